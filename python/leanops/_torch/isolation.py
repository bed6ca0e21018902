"""Keeps a capture from showing in the rest of the process. The user has not asked for Dynamo, nor for its changes."""

import functools
import inspect
import logging
import os
import random
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace
from typing import Any

import torch

from leanops._torch import capturing

_no_fork, _forking = threading.RLock(), threading.Lock()
_TRITON_CHECKS = ("has_triton", "has_triton_experimental_host_tma", "has_triton_tensor_descriptor_host_tma")


@contextmanager
def capture_lock() -> Iterator[None]:
    """One thread captures at a time, and a fork waits for it: a child would inherit Dynamo halfway, and its lock."""
    with capturing.lock, _no_fork:
        _hold_back_forks()
        yield
    with _forking:  # Or a fork that has waited would come just as the new graph's first op holds a weight's mutex.
        pass


@functools.cache
def _hold_back_forks() -> None:
    def before() -> None:
        _forking.acquire()
        _no_fork.acquire()

    def after() -> None:
        _no_fork.release()
        _forking.release()

    def after_in_child() -> None:
        if not capturing.lock._is_owned():
            capturing.lock._at_fork_reinit()
        after()

    os.register_at_fork(before=before, after_in_parent=after, after_in_child=after_in_child)


class Overrides(ExitStack):
    """Replaces attributes until it closes. One that this torch lacks is skipped."""

    def set(self, owner: Any, name: str, value: object) -> None:
        """For code that runs only under the capture lock, or to which the change makes no difference."""
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
            setattr(owner, name, value)

    def set_for_thread(self, owner: Any, name: str, function: Callable[..., Any]) -> None:
        """Other threads get the original function, and so does whoever has kept the replacement after the end."""
        original, thread = vars(owner).get(name), [threading.get_ident()]
        self.callback(thread.clear)

        def replacement(*args: Any, **kwargs: Any) -> Any:
            chosen: Any = function if threading.get_ident() in thread else original
            return chosen(*args, **kwargs)

        self.set(owner, name, replacement)


class _Overlay:
    """A Python module with some members replaced, for one of Dynamo's files. Dynamo knows the real ones by identity."""

    def __init__(self, module: object, **members: object) -> None:
        vars(self).update(members, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _nothing(*_args: object, **_kwargs: object) -> None:
    return None


@contextmanager
def leaving_no_trace() -> Iterator[None]:
    """Surrounds a capture, inside the capture lock."""
    with Overrides() as overrides:
        # These switch off the checks in `torch.distributions`, and patch `nn.Module.__init__`.
        overrides.set(getattr(capturing.eval_frame, "TorchPatcher", object), "patch", _nothing)
        overrides.set(capturing.eval_frame, "install_generation_tagging_init", _nothing)
        # Without a GPU it installs a fake one, which dies with the thread. The next capture would crash.
        overrides.set_for_thread(torch._C, "_ensureCUDADeviceGuardSet", _nothing)
        # A guard on a missing attribute leaves its owner in this shared dict, and with it the whole block.
        shared = capturing.guards._get_closure_vars
        overrides.set(capturing.guards, "_get_closure_vars", lambda: dict(shared()))
        _spare_generators(overrides)
        if not torch.cuda.is_initialized():
            _spare_cuda(overrides)
        _silence(overrides)
        overrides.callback(forget_inspected_classes)
        yield


def forget_inspected_classes() -> None:
    """In Python 3.12.0 to 3.12.3, `inspect.getattr_static` keeps an object's class alive, and all that it refers to."""
    if cache := getattr(inspect, "_shadowed_dict_from_mro_tuple", None):
        cache.cache_clear()


def _spare_generators(overrides: Overrides) -> None:
    """A trace draws nothing, but Dynamo rewinds the generators after it, and with them other threads' draws."""
    overrides.set_for_thread(random, "setstate", _nothing)
    cpu = _Overlay(torch.random, set_rng_state=_nothing)
    cuda = _Overlay(torch.cuda, is_available=lambda: False)  # Reading its generator would also start CUDA.
    overrides.set(capturing.convert_frame, "torch", _Overlay(torch, random=cpu, cuda=cuda))


def _spare_cuda(overrides: Overrides) -> None:
    """Dynamo asks about the GPU whatever the tensors. Even counting devices keeps a forked child from using one."""
    accelerator = _Overlay(torch.accelerator, is_available=lambda: False, current_accelerator=_nothing)
    for home in (capturing.streams, capturing.convert_frame):
        overrides.set(home, "torch", _Overlay(home.torch, accelerator=accelerator))
    overrides.set(capturing.fake_tensors.FakeTensorMode, "avoid_device_init", True)
    overrides.set_for_thread(capturing.fake_tensors, "_avoid_device_init", lambda: True)
    for home in (capturing.triton, capturing.utils):
        for name in _TRITON_CHECKS:
            overrides.set_for_thread(home, name, functools.partial(_unless_tracing, vars(home).get(name)))


def _unless_tracing(check: Any, *args: object, **kwargs: object) -> bool:
    """A module that is imported during the capture would keep a wrong answer, so it gets the true one."""
    return sys._getframe(2).f_code.co_name == "<module>" and check(*args, **kwargs)


def _silence(overrides: Overrides) -> None:
    """Drops Dynamo's warnings and logs, but not those of other threads."""
    thread = threading.get_ident()
    # A filter's pattern can be any object with `match`.
    entry: Any = ("ignore", SimpleNamespace(match=lambda _: threading.get_ident() == thread), Warning, None, 0)
    filters: Any = warnings.filters

    @overrides.callback
    def remove_filter() -> None:
        with suppress(ValueError):
            filters.remove(entry)

    def is_anothers(record: logging.LogRecord) -> bool:
        return threading.get_ident() != thread

    filters.insert(0, entry)
    log = logging.getLogger(capturing.fake_tensors.__name__)
    log.addFilter(is_anothers)
    overrides.callback(log.removeFilter, is_anothers)
