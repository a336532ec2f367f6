// Copying and adding rows.
#pragma once

namespace lockstep::LEVEL {

inline void run(const Copy& op, Pool& pool) {
  constexpr Index kBlock = 8192;  // Values in a task, so that threads can share one long row.
  const Index num_groups = op.out.shape[1];
  const Index width = op.out.width();
  const Index num_blocks = ceil_div(width, kBlock);
  pool.for_each(op.num_rows * num_groups * num_blocks, std::min(width, kBlock), [&](Index task) {
    const Index row = task / (num_groups * num_blocks);
    const Index group = task / num_blocks % num_groups;
    const Index start = task % num_blocks * kBlock;
    const Index count = std::min(kBlock, width - start);
    const Index source = op.sources ? op.sources[row] : row;
    const Index target = op.targets ? op.targets[row] : row;
    if (source < 0 || target < 0) return;
    const float* x = op.x.at(checked(source, op.x.size(), "row"), group) + start;
    float* out = op.out.at(checked(target, op.out.size(), "row"), group) + start;
    if (op.adds) {
      for (Index i = 0; i < count; ++i) out[i] += x[i];
    } else {
      std::copy_n(x, count, out);
    }
  });
}

}  // namespace lockstep::LEVEL
