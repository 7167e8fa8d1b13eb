#include "areas.h"

NB_MODULE(_core, module) {
  module.doc() = "The half of Noria that needs no torch.";
  noria::bindings::bind_base(module);
}
