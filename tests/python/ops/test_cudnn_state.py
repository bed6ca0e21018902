"""CudnnDropoutState: seeding, saving, threads, streams and graph capture."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

import leanops
from cudnn_calls import SEED, assert_dropped, masks, sample, saved_form
from leanops import CudnnDropoutState, cudnn_dropout
from op_table import P

needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


def assert_same_masks_in_any_order(actual, expected):
    assert sorted(mask.tolist() for mask in actual) == sorted(mask.tolist() for mask in expected)


@contextmanager
def capturing():
    """Captures a graph that is never empty, since torch warns of those."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        torch.zeros(1, device="cuda")
        yield graph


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

    @pytest.mark.parametrize("stateful", [False, True], ids=["stateless", "stateful"])
    def test_seeding_during_capture_is_refused(self, x, stateful):
        state, before = CudnnDropoutState(SEED) if stateful else None, torch.get_rng_state()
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
