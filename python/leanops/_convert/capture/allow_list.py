"""The kinds of Python value and call that a graph may depend on. Code that touches any other is not captured.

| Kind | Guarded by |
|---|---|
| Tensors, constants, and the containers below | Dynamo, which follows them from the call's arguments or a global |
| Instances of Python classes, modules among them | Dynamo. `Observation` adds absent attributes and bound methods |
| Globals, the members of classes, and the code and defaults of functions | `CodeGuard` |
| torch's tensor ops | Nothing: they run in the graph |
| The listed functions of Python and torch | Nothing: they depend on their arguments and on guarded modes alone |

The code of torch, Python's library and leanops is trusted to use other things, but its lookups are guarded too.
"""

import builtins
import inspect
import sys
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from types import BuiltinFunctionType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.nn import Module
from torch.nn import functional as F

from leanops._convert.capture.callees import is_loaded_for_its_call
from leanops._convert.capture.guards import Reads, is_constant, is_pinned
from leanops._convert.capture.integration import INTEGRATIONS
from leanops._patches import home_of, package_of
from leanops._torch.call_sites import is_compiled_function
from leanops._torch.graphs import example_of, has_subgraph
from leanops._torch.modes import MODE_SWITCHES, may_record_gradients
from leanops._torch.modules import ORDINARY_TENSORS, own_parameter
from leanops._torch.observer import Frame, Owner, asks_if_compiling, is_taken_as_constant, is_tensor_op


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_CONTAINERS: tuple[type, ...] = (tuple, list, dict, OrderedDict, set, frozenset, MappingProxyType, type({}.keys()))
_TRUSTED_PACKAGES = {"torch", "leanops", "einops", *sys.stdlib_module_names}
_PURE_MODULES = _words("""
    math operator _operator itertools numbers enum typing types abc collections.abc dataclasses inspect
""")
_PURE_NAMES = {
    "builtins": _words("""
        abs all any bool bytes callable complex delattr dict divmod enumerate filter float format frozenset getattr
        hasattr int isinstance issubclass iter len list map max min next object pow range repr reversed round set
        setattr slice sorted str sum super tuple type zip
        classmethod staticmethod property function getset_descriptor member_descriptor method_descriptor
        wrapper_descriptor method-wrapper builtin_function_or_method NoneType
    """),
    "argparse": _words("Namespace _AttributeHolder"),
    "collections": _words("OrderedDict namedtuple"),
    "contextlib": _words("nullcontext ContextDecorator AbstractContextManager AbstractAsyncContextManager"),
    "functools": _words("partial wraps"),
    "_functools": _words("reduce"),
    "weakref": _words("ReferenceType"),
}
_TRACED_TORCH_MODULES = (
    *("torch.nn.", "torch.functional", "torch._tensor", "torch._ops", "torch._library.", "torch._jit_internal"),
    *("torch.amp.", "torch.cuda.amp.", "torch.cpu.amp.", "torch.autograd.grad_mode", "torch.autograd.function"),
    *("torch.utils._contextlib", "torch.utils._pytree", "torch.utils.checkpoint", "torch.torch_version"),
    "torch.utils._device",
)
_TORCH_NAMES = _words("""
    Tensor TensorBase FloatTensor LongTensor Size device dtype finfo iinfo ScriptFunction _FunctionBase pybind11_object
    is_tensor is_floating_point is_complex numel promote_types result_type sym_int sym_float sym_max sym_min
    is_grad_enabled is_autocast_enabled get_autocast_dtype get_autocast_gpu_dtype get_default_dtype
    is_tracing is_fx_tracing is_in_onnx_export annotate is_available get_device_capability get_device_properties
    _assert _check _check_is_size _check_with _log_api_usage_once
    record_function _ContextDecorator TorchFunctionMode
""")
_TENSOR_MEMBERS = _words("""
    shape size dim ndim ndimension numel nelement stride is_contiguous dtype element_size itemsize is_floating_point
    is_complex device get_device is_cuda is_cpu is_meta is_mps is_xpu layout is_sparse is_nested is_quantized
    requires_grad T H mT mH data type float double half bfloat16 bool byte char short int long cfloat cdouble cpu cuda
    new new_tensor item tolist __class__
""")
_OPS_WITHOUT_RESULT = {"setitem", "_log_api_usage_once", *MODE_SWITCHES}

MOST_CALLS = 600
"""In one graph. T5's decoder layer, with an adapter on each GEMM, makes about 250."""
TOO_LONG = "it makes too many calls for one graph"


class Refusal(Exception):
    """Ends a capture. Its text is the reason."""


class Inspector:
    """Follows one trace. It refuses what is not on the list, and records the lookups to guard."""

    def __init__(self) -> None:
        self.reads = Reads()
        self.reads.add_class(torch.nn.Parameter)
        self.refusal: str | None = None
        """The first reason. Dynamo may catch the exception, or wrap it."""
        self._read_by_trusted: set[int] = set()

    def enter(self, frame: Frame) -> None:
        """Checks a function that is traced into."""
        self.reads.attributes.add(frame.code.co_name)
        if is_trusted(frame):
            return
        if frame.code.co_name == "__enter__":
            self._refuse(frame, "it enters a context manager that could catch an error or switch a mode")
        if (function := frame.function) is None:
            return
        self.reads.functions[function] = None
        is_dataclass_init = frame.code.co_name == "__init__" and frame.code.co_filename == "<string>"
        if not (frame.is_tracked or is_dataclass_init):
            defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
            if set(frame.code.co_freevars) - {"__class__"} or not all(map(is_pinned, defaults)):
                self._refuse(frame, "no guard reaches the closure or the defaults of a function that it calls")
            for default in defaults:
                self._check(frame, default)

    def read_global(self, frame: Frame, name: str) -> None:
        """Checks and records a global or a builtin."""
        self.reads.add_global(frame.globals, name)
        if name not in frame.globals:
            self._read_member(frame, builtins, name)
        elif is_trusted(frame):
            self._read_by_trusted.add(id(frame.globals[name]))
        else:
            value = frame.globals[name]
            self._check(frame, value)
            # Dynamo finds globals by their module's name, which `exec` and `runpy` can give to another dict.
            if not is_pinned(value) and getattr(sys.modules.get(frame.module), "__dict__", None) is not frame.globals:
                self._refuse(frame, f"no guard reaches the global {name}")

    def read_attribute(self, frame: Frame, owner: Owner, name: str) -> None:
        """Checks and records an attribute."""
        if isinstance(owner.value, ModuleType):
            self._read_member(frame, owner.value, name)
            return
        is_class = isinstance(owner.value, type)
        cls = owner.value if is_class else owner.cls
        self.reads.attributes.add(name)
        self.reads.add_class(cls)
        self.reads.add_class(owner.cls)
        if is_trusted(frame):
            return
        if name == "__dict__" and owner.is_tracked:
            self._refuse(frame, f"it reads the __dict__ of a {cls.__name__}, which no guard covers")
        is_parameter = isinstance(owner.value, Module) and own_parameter(owner.value, name) is not None
        if is_parameter and is_loaded_for_its_call(owner.value):
            self._refuse(frame, f"it reads the {name} of a {cls.__name__}, which is loaded only for that one's call")
        member = inspect.getattr_static(cls, name, None)
        if issubclass(cls, Tensor) and hasattr(Tensor, name):
            if not (name in _TENSOR_MEMBERS or is_tensor_op(name) or is_tensor_op(name.strip("_"))):
                self._refuse(frame, f"it uses Tensor.{name}, which no guard covers")
        elif (is_class or not owner.is_tracked) and not is_pinned(member) and not hasattr(type(member), "__get__"):
            self._refuse(frame, f"it reads {cls.__name__}.{name}, a {type(member).__name__} that no guard covers")

    def write(self, frame: Frame, owner: Owner | None, name: str) -> None:
        """Only instances may be written to."""
        is_shared = owner is None or isinstance(owner.value, type | ModuleType)
        if is_shared or (owner and owner.cls is FunctionType and owner.is_tracked):
            self._refuse(frame, f"it sets {name}, which belongs to a Python module, a class or a function")

    def use(self, frame: Frame, value: object, home: str) -> bool:
        """Checks a value that comes from outside the trace. Returns False for one of trusted code's own."""
        self.reads.add_class(value if isinstance(value, type) else type(value))
        is_librarys_own = id(value) in self._read_by_trusted or home.partition(".")[0] in _TRUSTED_PACKAGES
        # Only trusted code gets as far as the insides of `os.environ`.
        if (is_librarys_own and is_trusted(frame)) or frame.module == "os":
            return False
        self._check(frame, value)
        return True

    def catch(self, frame: Frame) -> None:
        """A graph has no handlers."""
        if not is_trusted(frame):
            self._refuse(frame, "it runs a tensor op inside a try statement")

    def grow(self, frame: Frame, calls: int) -> None:
        """Stops a capture that would take long, as one does that unrolls a loop over the tokens."""
        if calls > MOST_CALLS:
            self._refuse(frame, f"{TOO_LONG}: over {MOST_CALLS}")

    def takes_over(self, namespace: dict[str, Any], name: str) -> bool:
        """Records the global, if `CodeGuard` can stand in for Dynamo's guard on it."""
        self.reads.add_global(namespace, name)
        return name in namespace and is_pinned(namespace[name])

    def takes_over_member(self, name: str, value: object) -> bool:
        """The same for a member of a class."""
        self.reads.attributes.add(name)
        return is_pinned(value)

    def check_graph(self, graph: Graph, inputs: Sequence[object]) -> None:
        """Checks the finished graph, and records the functions that it calls."""
        if self.refusal is not None:
            raise Refusal(self.refusal)
        if any(map(has_subgraph, graph.nodes)):
            self._refuse(None, "it calls a checkpoint or an autograd Function")
        # Our ops may save an operand that torch's do not.
        if may_record_gradients(graph) and any(isinstance(x, Tensor) and x.is_inference() for x in inputs):
            self._refuse(None, "it reads a tensor that was made under inference_mode, which backward cannot save")
        # Dynamo reaches a cached method without using it as a value.
        for cls in self.reads.classes:
            for name in vars(cls).keys() & self.reads.attributes:
                member = vars(cls)[name]
                function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
                if _is_cached(function) and (problem := _problem_with_function(function)):
                    self._refuse(None, problem)
        for node in graph.nodes:
            if node.op == "call_method":
                self.reads.attributes.add(node.target)
            elif node.op == "call_function":
                self._check_call(node)

    def _check_call(self, node: Node) -> None:
        name = getattr(node.target, "__name__", "")
        if package_of(node.target) not in _TRUSTED_PACKAGES and isinstance(node.target, FunctionType):
            self._refuse(None, f"it calls {name}, which Dynamo runs an extra time and does not trace")
        is_harmless = name in _OPS_WITHOUT_RESULT or any(word in name for word in ("check", "assert", "constrain"))
        is_op = is_tensor_op(name) or home_of(node.target).startswith("torch._ops")
        if example_of(node) is None and package_of(node.target) == "torch" and not (is_harmless or is_op):
            self._refuse(None, f"it calls {name}, which changes a state that an error would not restore")
        if package_of(node.target) == "_operator":
            self.reads.attributes.update(f"__{form}{name.rstrip('_')}__" for form in ("", "r"))
        for home in (F, torch):
            self.reads.add_global(vars(home), name)
        if isinstance(node.target, FunctionType):
            self.reads.functions[node.target] = None

    def _read_member(self, frame: Frame, module: ModuleType, name: str) -> None:
        self.reads.add_global(vars(module), name)
        if is_trusted(frame):
            self._read_by_trusted.add(id(getattr(module, name, None)))
            return
        self._check(frame, module)
        if hasattr(module, name):  # A lazy module stores the member now.
            if name not in vars(module):
                self._refuse(frame, f"it reads {module.__name__}.{name}, which is computed on each use")
            self._check(frame, vars(module)[name])

    def _check(self, frame: Frame, value: Any) -> None:
        if _asks_if_compiling(value):
            if not any(each.may_ask_if_compiling(frame.module, frame.code.co_name) for each in INTEGRATIONS):
                self._refuse(frame, f"it asks {value.__name__}(), to which a capture would answer True")
        elif problem := _problem_with(value):
            self._refuse(frame, problem)

    def _refuse(self, frame: Frame | None, reason: str) -> NoReturn:
        self.refusal = self.refusal or (reason if frame is None else f"{reason} ({frame.place})")
        raise Refusal(self.refusal)


def is_trusted(frame: Frame) -> bool:
    """Whether the frame's code is exempt from the list."""
    module = frame.module
    is_library = module.partition(".")[0] in _TRUSTED_PACKAGES or module.startswith("namedtuple_")
    return is_library or any(each.trusts(module, frame.code.co_name) for each in INTEGRATIONS)


def _asks_if_compiling(value: object) -> bool:
    if not isinstance(value, FunctionType):
        return False
    home, name = home_of(value), value.__name__
    return asks_if_compiling(value) or any(each.asks_if_compiling(home, name) for each in INTEGRATIONS)


def _problem_with(value: Any) -> str | None:
    """Why a graph may not depend on the value. A container's items are checked when they are used."""
    if is_constant(value) or type(value) in (*_CONTAINERS, *ORDINARY_TENSORS):
        return None
    if isinstance(value, ModuleType):
        name = value.__name__
        is_listed = name not in sys.stdlib_module_names or name in _PURE_MODULES or name in _PURE_NAMES
        return None if is_listed else f"it uses the module {name}, whose state no guard covers"
    if isinstance(value, MethodType):
        return _problem_with(value.__func__)
    if isinstance(value, FunctionType | BuiltinFunctionType) or hasattr(type(value), "cache_info"):
        return _problem_with_function(value)
    cls = value if isinstance(value, type) else type(value)
    if value is cls and issubclass(cls, BaseException | Tensor):
        return None
    if all(map(_is_listed, cls.__mro__)) and (value is cls or not isinstance(value, Tensor | Iterator)):
        return None
    return f"it uses a {cls.__module__}.{cls.__qualname__}, whose state no guard covers"


def _problem_with_function(function: Any) -> str | None:
    home, name = home_of(function), function.__name__
    if any(each.trusts(home, name) for each in INTEGRATIONS) or package_of(function) == "leanops":
        return None
    if is_compiled_function(function):  # The function inside it is checked as it is traced.
        return None
    if _is_cached(function):
        return f"it calls {name}, whose result is cached"
    return None if _is_listed(function) else f"it calls {name}, which may depend on a state that no guard covers"


def _is_cached(function: object) -> bool:
    return hasattr(type(function), "cache_info") or (
        isinstance(function, FunctionType) and is_taken_as_constant(function)
    )


def _is_listed(code: Any) -> bool:
    """Whether a function or class is on the list, or is Python code that is checked as it is traced."""
    home, name = home_of(code), code.__name__
    if package_of(code) == "torch" or name in ("pybind11_object",):
        if isinstance(code, type) and home.startswith("torch.distributed.fsdp"):
            return True  # FSDP2 mixes a class into each block, but does its work in hooks.
        return home.startswith(_TRACED_TORCH_MODULES) or name in _TORCH_NAMES or is_tensor_op(name)
    if package_of(code) in sys.stdlib_module_names:
        return home in _PURE_MODULES or name in _PURE_NAMES.get(home, ())
    return isinstance(code, FunctionType | type)
