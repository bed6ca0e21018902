#include "torchscript/classes.h"

#include <leanops/cudnn_dropout_state.h>
#include <torch/custom_class.h>

namespace leanops {

void register_classes() {
  using State = CudnnDropoutState;
  static const auto state_class =
      torch::class_<State>("leanops", "CudnnDropoutState")
          .def(torch::init<int64_t>(), "", {torch::arg("seed")})
          .def("manual_seed", &State::manual_seed, "", {torch::arg("seed")})
          .def("initial_seed", &State::initial_seed)
          .def("get_state", &State::get_state)
          .def("set_state", &State::set_state, "", {torch::arg("state")})
          .def("state_bytes", &State::state_bytes)
          .def("reserve_bytes", &State::reserve_bytes, "", {torch::arg("numel")})
          .def_pickle([](const c10::intrusive_ptr<State>& state) { return state->get_state(); },
                      [](const at::Tensor& saved) {
                        auto state = c10::make_intrusive<State>(0);
                        state->set_state(saved);
                        return state;
                      });
}

}  // namespace leanops
