// The methods and the saved form of torch.classes.leanops.

#include "ops/cudnn_dropout/state_class.h"

namespace leanops {
namespace {

using State = CudnnDropoutState;

[[maybe_unused]] const auto& with_methods =
    state_class()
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

}  // namespace

}  // namespace leanops
