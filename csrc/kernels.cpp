// All the kernels, compiled once for each SIMD level.
//
// The level is switched on by a pragma after the shared headers, not by a compiler flag. A flag would also compile the
// standard library's inline functions for that level, and the linker may keep those copies for every level. For the
// same reason, the headers in simd/ and kernels/ include only each other.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <limits>
#include <utility>
#include <vector>

#include "levels.h"

#if defined(LOCKSTEP_AVX512)
#define LEVEL avx512
#define FEATURES "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx2,fma,f16c"
#define PRIMITIVES "simd/avx512.h"
#elif defined(LOCKSTEP_AVX2)
#define LEVEL avx2
#define FEATURES "avx2,fma,f16c"
#define PRIMITIVES "simd/avx2.h"
#elif defined(LOCKSTEP_NEON)
#include <arm_neon.h>
#define LEVEL neon
#define PRIMITIVES "simd/neon.h"
#else
#define LEVEL portable
#define PRIMITIVES "simd/portable.h"
#endif

#define PRAGMA_TEXT(text) _Pragma(#text)
#define PRAGMA(text) PRAGMA_TEXT(text)
#define UNROLL PRAGMA(GCC unroll 16)

#if defined(FEATURES)
#if !defined(__clang__)  // GCC 12 warns of the operands that its own intrinsics leave undefined on purpose.
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#if defined(__clang__)
PRAGMA(clang attribute push(__attribute__((target(FEATURES))), apply_to = function))
#else
#pragma GCC push_options
PRAGMA(GCC target(FEATURES))
#endif
#endif

// clang-format off
#include PRIMITIVES
// clang-format on

#include "kernels/attention.h"
#include "kernels/compress.h"
#include "kernels/copy.h"
#include "kernels/drafts.h"
#include "kernels/engram.h"
#include "kernels/experts.h"
#include "kernels/hyper.h"
#include "kernels/linear.h"
#include "kernels/ngram.h"
#include "kernels/pack.h"
#include "kernels/route.h"
#include "kernels/rows.h"
#include "kernels/rowwise.h"
#include "kernels/runs.h"
#include "kernels/sample.h"
#include "kernels/select.h"

#if defined(FEATURES) && defined(__clang__)
#pragma clang attribute pop
#elif defined(FEATURES)
#pragma GCC pop_options
#endif

namespace lockstep::LEVEL {

void dispatch(const Op& op, Pool& pool) {
  std::visit([&](const auto& call) { run(call, pool); }, op);
}

}  // namespace lockstep::LEVEL
