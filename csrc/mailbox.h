// The host memory through which a GPU gives experts to the CPU. lockstep/ops/mailbox.py describes the exchange.
#pragma once

#include "types.h"

namespace lockstep {

struct Request {
  int32_t number;  // Written last.
  int32_t layer, num_rows, num_chosen;
  float limit;
};

struct Mailbox {
  Request* request;
  int32_t* reply;
  View<int64_t, 2> addresses;
  View<int32_t> ids;
  View<float> x, terms;
};

}  // namespace lockstep
