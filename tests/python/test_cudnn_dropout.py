"""cudnn_dropout and its state: against bare cuDNN on a GPU, and against dropout_mask on the CPU."""

import struct
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import leanops
from benchmarks import bare_vendor
from gpu_profile import kernels_of
from leanops import CudnnDropoutState, cudnn_dropout

P = 0.3
SEED = 1234
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
LAYOUTS = {
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "channels_last_columns": lambda x: x.contiguous(memory_format=torch.channels_last)[..., ::2],
    "transposed": lambda x: x.transpose(0, 3),
    "misaligned": lambda x: x.flatten()[1:],
    "expanded": lambda x: x[:1].expand_as(x),
}
needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


@pytest.fixture(params=["stateless", "stateful"])
def state(request):
    return CudnnDropoutState(SEED) if request.param == "stateful" else None


def sample(*shape, device, dtype=torch.float32):
    """Distinct values away from zero, so that a zero in the output is a dropped element."""
    return (torch.rand(shape, device=device) + 1).to(dtype)


def masks(state, device, count=1):
    x = torch.ones(4099, device=device)
    return torch.stack([cudnn_dropout(x, P, state=state) != 0 for _ in range(count)]).cpu()


def assert_dropped(result, source, kept, p=P):
    # cuDNN takes p as a float32, which bounds the precision of its scale.
    rtol = max(torch.finfo(source.dtype).eps, 4 * torch.finfo(torch.float32).eps)
    torch.testing.assert_close(result.double(), source.double() * kept / (1 - p), rtol=rtol, atol=0)


def assert_same_masks_in_any_order(actual, expected):
    assert sorted(mask.tolist() for mask in actual) == sorted(mask.tolist() for mask in expected)


def saved_form(seed=SEED, calls=0, generators=b"", version=1):
    """A state written from the layout in docs/cudnn.md."""
    body = struct.pack("<qQQ", seed, calls, len(generators)) + generators
    return torch.frombuffer(
        bytearray(b"leandrop" + struct.pack("<II", version, zlib.crc32(body)) + body), dtype=torch.uint8
    )


@contextmanager
def capturing():
    """Captures a graph that is never empty, since torch warns of those."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        torch.zeros(1, device="cuda")
        yield graph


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

    @pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
    @pytest.mark.parametrize("p", [0.0001, 0.1, 0.999])
    def test_the_rate_is_p(self, device, dtype, p):
        x = torch.ones(2**20, device=device, dtype=dtype)
        dropped = (cudnn_dropout(x, p) == 0).sum().item()
        assert abs(dropped - p * x.numel()) < 5 * (x.numel() * p * (1 - p)) ** 0.5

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


class TestState:
    def test_seeding_again_repeats_the_masks(self, device):
        state = CudnnDropoutState(SEED + 1)
        other = masks(state, device, 2)
        state.manual_seed(SEED)
        assert state.initial_seed() == SEED
        assert torch.equal(again := masks(state, device, 2), masks(CudnnDropoutState(SEED), device, 2))
        assert not torch.equal(again, other)
        assert not torch.equal(again[0], again[1])

    def test_a_state_leaves_torchs_generator_alone(self, device):
        before = torch.get_rng_state()
        masks(CudnnDropoutState(SEED), device)
        assert torch.equal(torch.get_rng_state(), before)

    def test_a_saved_state_goes_on_where_it_stopped(self, device):
        state, fresh = CudnnDropoutState(-SEED), CudnnDropoutState(0)
        with torch.inference_mode():
            masks(state, device, 2)
        saved = state.get_state()
        expected = masks(state, device, 2)
        for resumed in (state, fresh):
            resumed.set_state(saved.to(device))
            assert resumed.initial_seed() == -SEED
            assert torch.equal(masks(resumed, device, 2), expected)
        assert torch.equal(fresh.get_state(), state.get_state())

    def test_a_gpus_state_works_on_the_cpu_and_is_kept_whole(self):
        generators, state = bytes(range(256)) * 3, CudnnDropoutState(0)
        state.set_state(saved_form(calls=7, generators=generators))
        assert torch.equal(masks(state, "cpu")[0], leanops.dropout_mask([4099], P, torch.tensor([SEED, 7])))
        assert torch.equal(state.get_state(), saved_form(calls=8, generators=generators))
        assert state.state_bytes() == len(generators)

    @pytest.mark.parametrize(
        ("saved", "error", "cause"),
        [
            (saved_form()[:0], ValueError, "truncated"),
            (saved_form()[:-1], ValueError, "truncated"),
            (saved_form(generators=b"abcd")[:-1], ValueError, "truncated"),
            (saved_form().repeat(2), ValueError, "corrupt"),
            (saved_form(version=2), ValueError, "version 2"),
            (torch.get_rng_state(), ValueError, "did not come from get_state"),
            (saved_form().view(5, 8), ValueError, "1-D"),
            (saved_form().to("meta"), ValueError, "on meta"),
            (saved_form().float(), TypeError, "uint8, but got float32"),
        ],
    )
    def test_a_bad_saved_state_is_refused_and_changes_nothing(self, device, saved, error, cause):
        state = CudnnDropoutState(7)
        masks(state, device)
        before = state.get_state()
        with pytest.raises(error, match=rf"leanops\.CudnnDropoutState: state .*{cause}"):
            state.set_state(saved)
        assert torch.equal(state.get_state(), before)

    def test_damage_to_any_byte_is_noticed(self):
        saved = saved_form(calls=3, generators=b"abcd")
        for flip in torch.eye(saved.numel(), dtype=torch.uint8):
            with pytest.raises(ValueError, match=r"leanops\.CudnnDropoutState: state "):
                CudnnDropoutState(0).set_state(saved ^ flip)

    def test_a_negative_element_count_is_refused(self):
        with pytest.raises(ValueError, match="numel must not be negative, but got -1"):
            CudnnDropoutState(SEED).reserve_bytes(-1)

    def test_threads_on_one_state_share_out_its_masks(self, device):
        def work(_):
            with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
                return masks(state, device, 25)

        state = CudnnDropoutState(SEED)
        with ThreadPoolExecutor(8) as pool:
            shared = torch.cat(list(pool.map(work, range(8))))
        assert_same_masks_in_any_order(shared, masks(CudnnDropoutState(SEED), device, 200))


class TestStateOnGpu:
    pytestmark = pytest.mark.cuda

    def test_a_state_from_another_kind_of_gpu_is_seeded_again_with_a_warning(self):
        state = CudnnDropoutState(0)
        masks(state, "cuda")
        with pytest.warns(UserWarning, match="another kind of GPU"):
            state.set_state(saved_form(calls=7, generators=bytes(48)))
        assert torch.equal(masks(state, "cuda"), masks(CudnnDropoutState(SEED), "cuda"))

    def test_a_call_waits_for_the_last_one_on_another_stream(self):
        state, x = CudnnDropoutState(SEED), torch.ones(4099, device="cuda")
        first = masks(state, "cuda")
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(100_000_000)
            second = cudnn_dropout(x, P, state=state)
        with torch.cuda.stream(torch.cuda.Stream()):
            third = cudnn_dropout(x, P, state=state)
        torch.cuda.synchronize()
        later = torch.stack([second, third]).cpu() != 0
        assert torch.equal(torch.cat([first, later]), masks(CudnnDropoutState(SEED), "cuda", 3))

    def test_running_out_of_memory_leaves_the_state_as_it_was(self):
        state = CudnnDropoutState(SEED)
        first = masks(state, "cuda")
        with pytest.raises(torch.OutOfMemoryError):
            cudnn_dropout(torch.ones(1, device="cuda").expand(2**42), P, state=state)
        assert torch.equal(torch.cat([first, masks(state, "cuda")]), masks(CudnnDropoutState(SEED), "cuda", 2))

    @needs_two_gpus
    def test_a_state_follows_x_to_a_second_gpu(self):
        state = CudnnDropoutState(SEED)
        moved = torch.cat([masks(state, device) for device in ("cuda:0", "cuda:1", "cuda:0")])
        assert torch.equal(moved, masks(CudnnDropoutState(SEED), "cuda:0", 3))


class TestGraphCapture:
    pytestmark = pytest.mark.cuda

    @pytest.fixture
    def x(self):
        return sample(4099, device="cuda")

    @pytest.fixture
    def warm_state(self, x):
        """A state at its first mask, after the warm-up that creates cuDNN's handles."""
        state, leaf = CudnnDropoutState(SEED), x.clone().requires_grad_()
        torch.autograd.grad(cudnn_dropout(leaf, P, state=state), leaf, x)
        state.manual_seed(SEED)
        return state

    def test_replays_draw_new_masks_that_backward_follows_and_seeding_repeats(self, x, warm_state):
        leaf, grad = x.clone().requires_grad_(), torch.randn_like(x)
        with capturing() as graph:
            y = cudnn_dropout(leaf, P, state=warm_state)
            (grad_x,) = torch.autograd.grad(y, leaf, grad)
        for _ in range(2):
            for expected in masks(CudnnDropoutState(SEED), "cuda", 3).cuda():
                graph.replay()
                assert_dropped(y, x, expected)
                assert_dropped(grad_x, grad, expected)
            warm_state.manual_seed(SEED)

    def test_eager_calls_and_replays_take_turns_across_streams(self, x, warm_state):
        results = [cudnn_dropout(x, P, state=warm_state)]
        with capturing() as graph:
            results += [cudnn_dropout(x, P, state=warm_state) for _ in range(2)]
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(100_000_000)
            graph.replay()
        results.append(cudnn_dropout(x, P, state=warm_state))
        torch.cuda.synchronize()
        assert torch.equal(torch.stack(results).cpu() != 0, masks(CudnnDropoutState(SEED), "cuda", 4))

    def test_seeding_during_capture_is_refused(self, x, state):
        before = torch.get_rng_state()
        with capturing(), pytest.raises(ValueError, match=r"leanops\.cudnn_dropout: .* graph capture"):
            cudnn_dropout(x, P, state=state)
        assert torch.equal(torch.get_rng_state(), before)

    def test_saving_or_reseeding_during_capture_is_refused(self, warm_state):
        with capturing():
            for call in (warm_state.get_state, lambda: warm_state.manual_seed(0)):
                with pytest.raises(ValueError, match=r"leanops\.CudnnDropoutState: .* graph capture"):
                    call()
        assert torch.equal(masks(warm_state, "cuda"), masks(CudnnDropoutState(SEED), "cuda"))

    @needs_two_gpus
    def test_a_captured_state_refuses_a_second_gpu(self, x, warm_state):
        with capturing():
            cudnn_dropout(x, P, state=warm_state)
        with pytest.raises(ValueError, match="a CUDA graph holds state on cuda:0"):
            masks(warm_state, "cuda:1")
