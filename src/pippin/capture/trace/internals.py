"""The private and experimental names of PyTorch that Pippin uses.

Any release of PyTorch may move one, so no other module imports them.
"""

# ruff: noqa: F401

from torch import _refs as refs
from torch._C import DisableTorchFunction, DispatchKey, parse_schema
from torch._C import _jit_debug_module_iterators as script_module_parts  # type: ignore[attr-defined]
from torch._C import _jit_try_infer_type as script_type_of
from torch._C import _set_grad_enabled as set_grad_enabled
from torch._C._functorch import is_functorch_wrapped_tensor, peek_interpreter_stack
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import config as dynamo_config
from torch._dynamo.source import LocalSource
from torch._dynamo.variables import builtin as dynamo_builtins
from torch._export.non_strict_utils import (
    _NonStrictTorchFunctionHandler as NonStrictTorchFunctionHandler,
)
from torch._export.non_strict_utils import _tensor_min_max as tensor_min_max
from torch._export.utils import _compiling_state_context as compiling_state_context
from torch._functorch import config as functorch_config
from torch._functorch.predispatch import _add_batch_dim as add_batch_dim
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch._ops import OpOverload, OpOverloadPacket
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes
from torch._subclasses.fake_impls import fast_detach
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    unset_fake_temporarily,
)
from torch.amp.autocast_mode import _enter_autocast as enter_autocast
from torch.amp.autocast_mode import _exit_autocast as exit_autocast
from torch.export._trace import DEFAULT_EXPORT_DYNAMO_CONFIG
from torch.export._trace import _ignore_backend_decomps as ignore_backend_decomps
from torch.export._tree_utils import reorder_kwargs
from torch.export.dynamic_shapes import _DimHint as DimHint
from torch.fx._lazy_graph_module import _use_lazy_graph_module as use_lazy_graph_module
from torch.fx._symbolic_trace import _maybe_revert_all_patches as maybe_revert_all_patches
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.proxy_tensor import _ProxyTensor as ProxyTensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, get_proxy_mode, make_fx
from torch.fx.experimental.symbolic_shapes import (
    DimDynamic,
    GuardOnDataDependentSymNode,
    ShapeEnv,
    free_unbacked_symbols,
    statically_known_true,
    uninteresting_files,
)
from torch.nn.modules.transformer import _detect_is_causal_mask as detect_is_causal_mask
from torch.utils import _pytree as pytree
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils._sympy.functions import FloorDiv, Max, Min, Mod, PythonMod
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.reference import PythonReferenceAnalysis
from torch.utils._sympy.symbol import SymT, symbol_is_type
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy
