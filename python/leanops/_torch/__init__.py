"""The one seam to torch's private parts: their names by feature here, and their meanings in the files beside this.

No name is looked up before its feature is used or installed, and one that is missing turns off that feature alone.
"""

from leanops._torch.feature import Feature, MissingFromTorch, report

__all__ = ["MissingFromTorch", "report"]

INDUCTOR_CONFIG = "torch._inductor.config"

baked_in_dropout = Feature("shard_batch on a TorchScript module", method_test_of="ScriptModule._c._has_method")

capturing = Feature(
    "fusing the blocks of a converted model",
    AttrSource="torch._dynamo.source:AttrSource",
    Builder="torch._dynamo.variables.builder:VariableBuilder",
    ConstantVariable="torch._dynamo.variables.constant:ConstantVariable",
    DeviceMode="torch.utils._device:DeviceContext",
    FunctionVariable="torch._dynamo.variables.functions:UserFunctionVariable",
    MethodVariable="torch._dynamo.variables.functions:UserMethodVariable",
    ModuleVariable="torch._dynamo.variables.nn_module:UnspecializedNNModuleVariable",
    ObjectVariable="torch._dynamo.variables.user_defined:UserDefinedObjectVariable",
    SymbolVariable="torch._dynamo.variables.tensor:SymNodeVariable",
    TensorVariable="torch._dynamo.variables.tensor:TensorVariable",
    Translator="torch._dynamo.symbolic_convert:InstructionTranslatorBase",
    TupleVariable="torch._dynamo.variables.lists:TupleVariable",
    all_dispatch_modes="torch.utils._python_dispatch:_get_current_dispatch_mode_stack",
    builder="torch._dynamo.variables.builder:",
    cache_entries="torch._C._dynamo.eval_frame:_debug_get_cache_entry_list",
    config="torch._dynamo.config:",
    convert_frame="torch._dynamo.convert_frame:",
    dict_version="torch._C._dynamo.guards:dict_version",
    dispatch_modes="torch._C:_len_torch_dispatch_stack",
    eval_frame="torch._dynamo.eval_frame:",
    excluded_keys="torch._C:_dispatch_tls_local_exclude_set",
    fake_tensors="torch._subclasses.fake_tensor:",
    forward_ad="torch.autograd.forward_ad:",
    function_modes="torch.overrides:_get_current_function_mode_stack",
    guards="torch._dynamo.guards:",
    included_keys="torch._C:_dispatch_tls_local_include_set",
    lock="torch._dynamo.convert_frame:compile_lock",
    optimize="torch._dynamo:optimize",
    pop_dispatch_mode="torch._C:_pop_torch_dispatch_stack",
    push_dispatch_mode="torch._C:_push_on_torch_dispatch_stack",
    shape_config="torch.fx.experimental._config:",
    streams="torch._dynamo.variables.streams:",
    tracing_answers="torch._dynamo.variables.torch:tracing_state_functions",
    triton="torch.utils._triton:",
    utils="torch._dynamo.utils:",
    wrap_proxy="torch._dynamo.variables.builder:wrap_fx_proxy",
)

compile_cache = Feature(
    "keeping torch.compile's cache apart for each build of leanops",
    config=f"{INDUCTOR_CONFIG}:",
    settings=f"{INDUCTOR_CONFIG}:_config",
)

draw_order = Feature(
    "drawing a key in a traced or compiled graph",
    TracingMode="torch.fx.experimental.proxy_tensor:ProxyTorchDispatchMode",
    config="torch._functorch.config:",
)

dtensor = Feature(
    "support for DTensor",
    Spec="torch.distributed.tensor._dtensor_spec:DTensorSpec",
    TensorMeta="torch.distributed.tensor._dtensor_spec:TensorMeta",
    default_shard_order="torch.distributed.tensor._dtensor_spec:DTensorSpec.compute_default_shard_order",
    group_named="torch._C._distributed_c10d:_resolve_process_group",
    group_names_of="DeviceMesh._dim_group_names",
    is_fake="torch._subclasses.fake_tensor:is_fake",
    local_of="DTensor._local_tensor",
    redistribute="torch.distributed.tensor._redistribute:redistribute_local_tensor",
    replicates_implicitly="DTensor._op_dispatcher._allow_implicit_replication",
    schema_of="OpOverload._schema",
    shard_order_of="DTensorSpec.shard_order",
    spec_of="DTensor._spec",
)

flop_count = Feature("counting the FLOPs of its ops", schema_of="OpOverload._schema")

fused_tracing = Feature(
    "recording fused ops in a trace or an export",
    maybe_mark_dynamic="torch._dynamo:maybe_mark_dynamic",
    symbolic_trace="torch.fx._symbolic_trace:",
    without_fx_patches="torch.fx._symbolic_trace:_maybe_revert_all_patches",
    without_proxies="torch.fx.experimental.proxy_tensor:disable_proxy_modes_tracing",
)

fusion = Feature(
    "fusion in converted models",
    FakeTensor="torch._subclasses.fake_tensor:FakeTensor",
    is_transformed="torch._C:_are_functorch_transforms_active",
)

jagged = Feature(
    "support for jagged tensors",
    max_length_of="NestedTensor._maybe_max_seqlen",
    min_length_of="NestedTensor._maybe_min_seqlen",
    ragged_dim_of="NestedTensor._ragged_idx",
    values_of="NestedTensor._values",
    view="torch.nested._internal.nested_tensor:nested_view_from_values_offsets_lengths",
)

key_check = Feature(
    "the check that ranks draw the same keys",
    backward_pass_id="torch._C:_current_graph_task_id",
    has_joined="DistributedDataParallel._join_config.enable",
)

lazy_tensors = Feature(
    "lazy_logits",
    follow_write="torch.utils._python_dispatch:return_and_correct_aliasing",
    make_wrapper="torch:Tensor._make_wrapper_subclass",
    version_of="Tensor._version",
    without_overrides="torch._C:DisableTorchFunctionSubclass",
)

onnx = Feature(
    "ONNX export",
    FunctionalMode="torch._subclasses.functional_tensor:FunctionalTensorMode",
    all_op_names="torch._C:_dispatch_get_all_op_names",
    caller_by_key_of="OpOverload._op_dk",
)

routing = Feature(
    "routing a model's own dropout calls",
    DispatchMode="torch.utils._python_dispatch:TorchDispatchMode",
    backward_pass_id="torch._C:_current_graph_task_id",
    has_mode="torch._C:_is_torch_function_mode_enabled",
    pop_mode="torch._C:_pop_torch_function_stack",
    push_mode="torch._C:_push_on_torch_function_stack",
    saving_hooks="torch._C._autograd:_top_saved_tensors_default_hooks",
    schema_of="OpOverload._schema",
    top_mode="torch.overrides:_get_current_function_mode",
)

scripting = Feature("calling its functions from TorchScript", register_builtin="torch.jit._builtins:_register_builtin")

state_dict_entries = Feature(
    "keeping a cuDNN state in the state dict",
    load="torch.nn:Module._load_from_state_dict",
    save="torch.nn:Module._save_to_state_dict",
)
