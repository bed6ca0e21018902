"""cudnn_dropout: against bare cuDNN on a GPU, and against dropout_mask on the CPU."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import leanops
from benchmarks.ops import bare_vendor
from cudnn_calls import SEED, assert_dropped, masks, sample, saved_form
from gpu_profile import kernels_of
from leanops import CudnnDropoutState, cudnn_dropout
from op_table import DTYPES, P

LAYOUTS = {
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "channels_last_columns": lambda x: x.contiguous(memory_format=torch.channels_last)[..., ::2],
    "transposed": lambda x: x.transpose(0, 3),
    "misaligned": lambda x: x.flatten()[1:],
    "expanded": lambda x: x[:1].expand_as(x),
}


@pytest.fixture(params=["stateless", "stateful"])
def state(request):
    return CudnnDropoutState(SEED) if request.param == "stateful" else None


class TestAgainstCudnn:
    pytestmark = pytest.mark.cuda

    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    @pytest.mark.parametrize("numel", [1, 33, 1_000_003])
    def test_both_directions_equal_the_bare_calls_bit_for_bit(self, dtype, numel):
        x, grad = (sample(numel, device="cuda", dtype=dtype) for _ in range(2))
        bare_dtype = torch.float32 if dtype == torch.bfloat16 else dtype
        bare, state = bare_vendor.CudnnDropout(x.to(bare_dtype), P, SEED), CudnnDropoutState(SEED)
        for _ in range(3):
            y = cudnn_dropout(x.requires_grad_(), P, state=state)
            assert torch.equal(y, bare.forward(x.to(bare_dtype)).to(dtype))
            assert torch.equal(torch.autograd.grad(y, x, grad)[0], bare.backward(grad.to(bare_dtype)).to(dtype))
        assert state.state_bytes() == bare.states.numel()
        assert state.reserve_bytes(numel) == bare.reserve.numel()

    def test_without_a_state_the_seed_comes_from_the_cpu_generator(self):
        x = sample(4099, device="cuda")
        torch.manual_seed(5)
        bare = bare_vendor.CudnnDropout(x, P, leanops.new_key("cpu")[0].item())
        torch.manual_seed(5)
        assert torch.equal(cudnn_dropout(x, P), bare.forward(x))

    def test_a_state_is_not_seeded_again_when_shape_or_p_changes(self):
        def kernels(calls):
            return kernels_of(lambda: [cudnn_dropout(x, p, state=state) for x, p in calls])

        state = CudnnDropoutState(SEED)
        small, big = sample(1000, device="cuda"), sample(300, 500, device="cuda")
        masks(state, "cuda")
        seeding = kernels_of(lambda: state.manual_seed(SEED))
        alternating = kernels([(big, 0.6), (small, 0.1)] * 3)
        assert seeding
        assert alternating
        assert not set(seeding) & set(alternating)

    def test_a_bad_status_becomes_an_exception_that_names_the_call(self):
        x = sample(4096, device="cuda")
        short_reserve = torch.zeros(512, dtype=torch.uint8, device="cuda")[:4]
        with pytest.raises(
            RuntimeError, match=r"leanops\.cudnn_dropout: cudnnDropoutBackward failed with CUDNN_STATUS"
        ):
            torch.ops.leanops._cudnn_dropout_replay(x, P, short_reserve, None)

    @pytest.mark.large
    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
    @pytest.mark.parametrize("numel", [2**31 + 17, 2**32 + 17])
    def test_a_tensor_past_cudnns_limit_equals_calls_on_its_pieces(self, dtype, numel):
        x = torch.empty(numel, device="cuda", dtype=dtype).uniform_(1, 2).requires_grad_()
        y = cudnn_dropout(x, P, state=CudnnDropoutState(SEED))
        assert torch.equal(torch.autograd.grad(y, x, x.detach())[0], y)
        state = CudnnDropoutState(SEED)
        for piece, result in zip(x.detach().split(2**30), y.detach().split(2**30), strict=True):
            assert torch.equal(cudnn_dropout(piece, P, state=state), result)


class TestResult:
    def test_on_the_cpu_the_key_is_the_seed_and_the_call_count(self):
        expected = [leanops.dropout_mask([4099], P, torch.tensor([SEED, call])) for call in range(3)]
        assert torch.equal(masks(CudnnDropoutState(SEED), "cpu", 3), torch.stack(expected))

    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    @pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
    def test_any_layout_keeps_its_format_and_its_mask_in_backward(self, device, state, dtype, layout):
        x = layout(sample(3, 5, 7, 10, device=device, dtype=dtype)).requires_grad_()
        y = cudnn_dropout(x, P, state=state)
        assert y.stride() == torch.empty_like(x).stride()
        assert 0 < y.count_nonzero() < y.numel()
        assert_dropped(y, x, y != 0)
        buffer = sample(x.numel() + 1, device=device, dtype=dtype)
        for grad in (buffer[:-1].view(x.shape), buffer[1:].view(x.shape), buffer[0].expand(x.shape), x.detach()):
            assert_dropped(torch.autograd.grad(y, x, grad, retain_graph=True)[0], grad, y != 0)

    @pytest.mark.parametrize("value", [float("inf"), float("nan")])
    @pytest.mark.parametrize("direction", ["forward", "backward"])
    def test_a_dropped_inf_or_nan_is_zero(self, device, value, direction):
        x = torch.ones(4099, device=device, requires_grad=True)
        y = cudnn_dropout(x, P, state=CudnnDropoutState(SEED))
        special = torch.full_like(x, value)
        if direction == "forward":
            result = cudnn_dropout(special, P, state=CudnnDropoutState(SEED))
        else:
            (result,) = torch.autograd.grad(y, x, special)
        torch.testing.assert_close(result, torch.where(y != 0, special, 0), equal_nan=True)

    @pytest.mark.parametrize("p", [1.0, 1 - 1e-12])
    def test_p_of_one_gives_zeros(self, device, state, p):
        x = torch.tensor([1.0, -2.0, float("inf")], device=device, requires_grad=True)
        y = cudnn_dropout(x, p, state=state)
        assert y.tolist() == torch.autograd.grad(y, x, x)[0].tolist() == [0, 0, 0]

    @pytest.mark.parametrize(("numel", "p", "training"), [(8, 0.0, True), (8, P, False), (0, P, True)])
    def test_a_call_with_nothing_to_drop_returns_x_and_draws_nothing(self, device, numel, p, training):
        x, state, before = sample(numel, device=device), CudnnDropoutState(SEED), torch.get_rng_state()
        assert cudnn_dropout(x, p, training) is x
        assert cudnn_dropout(x, p, training, state=state) is x
        assert torch.equal(torch.get_rng_state(), before)
        assert torch.equal(state.get_state(), saved_form())

    @pytest.mark.parametrize(
        ("dtype", "p", "error"),
        [(torch.float32, 1.5, ValueError), (torch.float32, float("nan"), ValueError), (torch.int64, P, TypeError)],
    )
    def test_bad_input_is_refused_and_leaves_the_state_alone(self, device, dtype, p, error):
        state = CudnnDropoutState(SEED)
        with pytest.raises(error, match=r"leanops\.cudnn_dropout: "):
            cudnn_dropout(torch.ones(8, device=device, dtype=dtype), p, state=state)
        assert torch.equal(state.get_state(), saved_form())


class TestGradient:
    def test_backward_keeps_a_key_or_one_bit_an_element(self, device, state):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            cudnn_dropout(sample(64, 100, device=device).requires_grad_(), P, state=state)
        assert [tensor.nbytes for tensor in saved] == [6400 // 8 if device == "cuda" else 16]

    def test_forwards_in_flight_each_keep_their_own_mask_and_p(self, device, state):
        calls = [
            (sample(*shape, device=device).requires_grad_(), p) for shape, p in [((999,), 0.1), ((40, 70), 0.6)] * 2
        ]
        results = [cudnn_dropout(x, p, state=state) for x, p in calls]
        for (x, p), y in zip(calls, results, strict=True):
            grad = torch.randn_like(x)
            assert_dropped(y, x, y != 0, p)
            assert_dropped(torch.autograd.grad(y, x, grad)[0], grad, y != 0, p)

    def test_second_derivatives_match_finite_differences(self, device):
        def seeded(x):
            return cudnn_dropout(x.t(), P, state=CudnnDropoutState(SEED)).square()

        x = sample(3, 4, device=device, dtype=torch.float64).requires_grad_()
        assert torch.autograd.gradgradcheck(seeded, x)

    @pytest.mark.parametrize("reentrant", [False, True])
    def test_checkpoint_without_a_state_changes_nothing(self, device, reentrant):
        def block(x):
            return cudnn_dropout(x, P).sin()

        def run(function):
            torch.manual_seed(1)
            leaf = x.clone().requires_grad_()
            y = function(leaf)
            y.backward(x)
            return torch.stack([y, leaf.grad])

        x = sample(999, device=device)
        assert torch.equal(run(lambda x: checkpoint(block, x, use_reentrant=reentrant)), run(block))

    @pytest.mark.parametrize("reentrant", [False, True])
    def test_checkpoint_with_a_state_is_refused(self, device, reentrant):
        state, x = CudnnDropoutState(SEED), sample(999, device=device).requires_grad_()
        y = checkpoint(lambda x: cudnn_dropout(x, P, state=state).sin(), x, use_reentrant=reentrant)
        with pytest.raises(ValueError, match=r"leanops\.cudnn_dropout: state .* checkpoint"):
            y.sum().backward()
        assert x.grad is None


class TestTransforms:
    def test_torch_func_and_forward_ad_are_refused_by_name(self, device, state):
        x = sample(4, 8, device=device)
        with pytest.raises(ValueError, match=r"leanops\.cudnn_dropout: torch\.func"):
            torch.func.grad(lambda x: cudnn_dropout(x, P, state=state).sum())(x)
        with forward_ad.dual_level(), pytest.raises(ValueError, match=r"leanops\.cudnn_dropout: forward-mode"):
            cudnn_dropout(forward_ad.make_dual(x, x), P, state=state)

    def test_compiled_calls_equal_eager_ones(self, device, state):
        def twice(x):
            return cudnn_dropout(x.t(), P, state=state) - cudnn_dropout(x.t(), P, state=state)

        def run(function):
            torch.manual_seed(1)
            if state is not None:
                state.manual_seed(SEED)
            results = [function(x) for x in inputs]
            return results, torch.autograd.grad(results, inputs, [x.detach().t() for x in inputs])

        torch.compiler.reset()
        inputs = [sample(rows, 33, device=device).requires_grad_() for rows in (5, 70)]
        compiled = torch.compile(twice, backend="aot_eager", dynamic=True, fullgraph=state is None)
        torch.testing.assert_close(run(compiled), run(twice), rtol=0, atol=0)

    def test_tracing_a_state_into_a_graph_is_refused(self, device):
        state = CudnnDropoutState(SEED)
        with pytest.raises(ValueError, match=r"leanops\.cudnn_dropout: state cannot be exported"):
            make_fx(lambda x: cudnn_dropout(x, P, state=state))(sample(8, device=device))
        assert torch.equal(state.get_state(), saved_form())

    def test_fake_cuda_tensors_get_the_shape_and_format_of_real_ones(self):
        with FakeTensorMode():
            x = torch.empty(3, 5, 7, 10, device="cuda", memory_format=torch.channels_last)
            y, reserve = torch.ops.leanops._cudnn_dropout_with_seed(x, P, torch.tensor(SEED))
        assert (y.device, y.shape, y.stride(), reserve.shape) == (x.device, x.shape, x.stride(), (132,))

    @pytest.mark.cuda
    def test_the_cuda_ops_pass_opcheck(self):
        x, seed = sample(33, 32, device="cuda").t().requires_grad_(), torch.tensor(SEED)
        y, reserve = torch.ops.leanops._cudnn_dropout_with_seed(x, P, seed)
        torch.library.opcheck(torch.ops.leanops._cudnn_dropout_with_seed.default, (x, P, seed))
        torch.library.opcheck(torch.ops.leanops._cudnn_dropout_replay.default, (x, P, reserve, y.stride()))
