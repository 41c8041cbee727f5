"""The stand-in for logits: a tensor that is computed only if some code reads it.

A host makes its model's head return one. Scaling, a softcap, casts and a swap of the first two dimensions are
recorded, and `logprobs` and `token_loss` hand the record to the op. Any other use runs the real head and the
recorded steps, so code that reads or changes the logits gets the values and gradients that it would without us.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch._dynamo
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from logitless import LogProbs, Teacher

from .changes import ChangeWatch
from .graph import (
    SCALES_GRADIENTS,
    WRAPPERS,
    Forwarded,
    Placeholder,
    calling_module,
    inside_function,
    replayed_gradients,
    tie,
)
from .head import HeadInputs, Scorer
from .transform import Transform

_METADATA = {
    *("shape", "size", "ndim", "dim", "ndimension", "numel", "nelement", "__len__", "element_size", "dtype"),
    *("device", "get_device", "is_cuda", "is_cpu", "is_meta", "is_nested", "is_sparse", "layout"),
    *("is_floating_point", "is_complex", "requires_grad", "grad_fn", "is_leaf", "_base"),
}
_CASTS = {"float", "to", "contiguous", "clone"}
_COPIES = {"clone", "detach", "view_as"}  # how a wrapper's autograd Function passes its input on
_NO_GRADIENT = (
    "the model {} a torch.autograd.Function, where logitless cannot give them a gradient; pass logits[...] there"
)

Step = Callable[[Tensor], Tensor]


class DeferredLogits(Tensor):
    """Logits that have a shape, a dtype and a device, but no memory until something other than the op reads them."""

    transform: Transform  # the scale and softcap that have been applied since the head
    # Lets a host answer an operation, given as (name, operands, kwargs), from what it has scored. None declines.
    shortcut: Callable[[str, tuple, dict], Any] | None = None
    _source: "_Source"
    _parent: "DeferredLogits | None"  # the stand-in that the last of `_steps` was applied to
    _steps: tuple[Step, ...]
    _transposed: bool
    _node: Any  # the Placeholder that receives this tensor's gradient; None if it has none
    _scaling_hooks: tuple[Step, ...] = ()  # hooks that multiply this tensor's gradient by a number
    _real: Tensor | None = None
    _real_version: int | None = None  # the version of `_real` whose history `_node` has
    _own_version = 0  # what `_version` should be: only `_follow_change` raises it

    @staticmethod
    def of_head(
        inputs: HeadInputs,
        run: Callable[[HeadInputs], Tensor],
        on_read: Callable[[str], None],
        upstream: Sequence[Tensor] = (),
    ) -> "DeferredLogits":
        """Stands for `run(inputs)`. If that has to run, `on_read` first gets the name of the operation that needs it.

        Backward reaches `upstream`, results scored from these inputs beforehand, only after this tensor's hooks.
        """
        if not torch.is_grad_enabled():  # the logits are constants, wherever they are scored
            inputs = inputs.detached()
        source = _Source(inputs, run, on_read)
        like = inputs.hidden.new_empty(0, dtype=source.dtype)
        result = source.new_stand_in(inputs.logits_shape, like, None, upstream)
        result.transform, result._steps, result._transposed = Transform(), (), False
        return result

    @staticmethod
    def of_real(logits: Tensor, group: Any = None, defaults: dict[str, Any] | None = None) -> "DeferredLogits":
        """Logits that a head made for real, to be scored in the same way. `group` is the one that splits them."""
        inputs = HeadInputs(logits, None, group=group, defaults=defaults or {})
        result = DeferredLogits.of_head(inputs, lambda given: given.hidden, lambda _: None)
        result.materialize()
        return result

    @property
    def computed(self) -> bool:
        """Whether the real logits exist. They may have been changed in place since, so they are what is scored."""
        return self._real is not None

    @torch.compiler.disable
    def logprobs(self, labels: Tensor | None, **options: Any) -> LogProbs:
        """`linear_logprobs` of these logits. Every per-token tensor, in and out, is laid out like them."""
        with self._source.autocast():
            return self._with_scaling_hooks(self._scorer().logprobs(labels, options))

    @torch.compiler.disable
    def token_loss(
        self, labels: Tensor | None, loss_fn: Callable[..., Tensor], *per_token: Tensor, **options: Any
    ) -> tuple[Tensor, LogProbs]:
        """`linear_token_loss` of these logits. Every per-token tensor, in and out, is laid out like them."""
        with self._source.autocast():
            return self._with_scaling_hooks(self._scorer().token_loss(labels, loss_fn, per_token, options))

    @torch.compiler.disable
    def as_teacher(self) -> Teacher:
        """These logits as another call's `teacher`, whose hidden states are laid out like them."""
        if self.computed:
            raise ValueError(
                "model cannot be a Teacher: its logits are more than one matmul, a scale and a softcap (a warning "
                "has said why). Merge any adapter on its output layer, and remove any hook that reads the logits"
            )
        return self._scorer().as_teacher(self._source.dtype)

    @torch.compiler.disable
    def materialize(self, operation: str = "materialize") -> Tensor:
        """The logits themselves, computed on the first call."""
        self._refuse_if_dirty()
        if self._real is None:
            self._source.compute(operation)
        assert self._real is not None
        return self._read_below_autograd() if inside_function() else self._real

    def _scorer(self) -> Scorer:
        self._refuse_if_dirty()
        if self._real is None:
            inputs = self._source.tied_inputs()
            moved_to = None if self.device == inputs.hidden.device else self.device
            return Scorer(
                inputs.detached() if self._node is None else inputs, self.transform, self._transposed, moved_to
            )
        inputs = self._source.inputs
        return Scorer(
            HeadInputs(self._real, None, group=None if inputs.gathered else inputs.group, defaults=inputs.defaults)
        )

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = (function.__self__ if function.__name__ in ("__get__", "__set__") else function).__name__
        if name == "_backward_hooks":  # autograd's own bookkeeping
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        if args and isinstance(self := args[0], cls) and not self.computed and function.__name__ != "__set__":
            if name in _METADATA or name == "register_hook" and self._accept_hook(*args[1:], **kwargs):
                with torch._C.DisableTorchFunctionSubclass():
                    return function(*args, **kwargs)
            if self.shortcut and (answer := self.shortcut(name, args[1:], kwargs)) is not None:
                return answer
            if (recorded := self._record(name, function, args[1:], kwargs)) is not None:
                return recorded
        real_args, real_kwargs = tree_map_only(cls, lambda logits: logits.materialize(name), (args, kwargs))
        result = function(*real_args, **real_kwargs)
        tree_map_only(cls, cls._follow_change, (args, kwargs))
        return result

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached by what bypasses `__torch_function__`, such as an operation of another tensor subclass."""
        raise TypeError(
            f"logits that logitless has not computed reached {function} in a way that it cannot follow; "
            "pass logits[...] there, which computes them"
        )

    def _accept_hook(self, hook: Step) -> bool:
        """Whether a gradient hook can do without the real logits."""
        caller = calling_module()
        if caller == SCALES_GRADIENTS:
            self._scaling_hooks += (hook,)
        elif not caller.startswith(WRAPPERS):
            return False
        self._source.wrapped = True
        return True

    def _with_scaling_hooks(self, results: Any) -> Any:
        """Scaling the gradient of the results comes to the same as scaling that of the logits."""
        logits = None if self.computed else self
        while logits is not None:
            _register(logits._scaling_hooks, results)
            logits = logits._parent
        return results

    def _record(self, name: str, function: Any, operands: tuple, kwargs: dict) -> "DeferredLogits | None":
        """The stand-in for an operation's result, or None if the operation needs the real logits."""
        self._refuse_if_dirty()
        shape, transform, transposed = list(self.shape), self.transform, self._transposed
        like = torch.empty(0, dtype=self.dtype, device=self.device)

        def step(logits: Tensor) -> Tensor:
            return function(logits, *operands, **kwargs)

        if self._node is not None and not torch.is_grad_enabled():
            if not (name in _COPIES and inside_function() and calling_module().startswith(WRAPPERS)):
                return None
            self._source.wrapped = True
            result = self._derive(lambda logits: logits, shape, like, transform, transposed)
            result._node = self._node  # the wrapper's Function hands the gradient on to it
            return result
        if any(isinstance(x, Tensor) for x in (*operands, *kwargs.values())):
            return None
        if name in ("detach", "data"):
            with torch.no_grad():
                return self._derive(step, shape, like, transform, transposed)
        if name in _CASTS:
            like = step(like)
        elif name == "transpose" and not kwargs and set(operands) == {0, 1} and len(shape) > 2:
            shape[0], shape[1], transposed = shape[1], shape[0], not transposed
        elif not kwargs and (longer := transform.then(name, *operands)) is not None:
            transform = longer
        else:
            return None
        return self._derive(step, shape, like, transform, transposed) if like.is_floating_point() else None

    def _derive(
        self, step: Step, shape: Sequence[int], like: Tensor, transform: Transform, transposed: bool
    ) -> "DeferredLogits":
        with torch.set_grad_enabled(torch.is_grad_enabled() and self._node is not None):
            result = self._source.new_stand_in(shape, like, self)
        result.transform, result._steps, result._transposed = transform, (*self._steps, step), transposed
        return result

    def _follow_change(self) -> None:
        """After a change in place, an autograd Function that is given the stand-in must see the new history."""
        real = self._real
        assert real is not None
        if self._node is not None and torch.is_grad_enabled() and real._version != self._real_version:
            with torch._C.DisableTorchFunctionSubclass():
                self._node, self._real_version = Forwarded.apply(self, real).grad_fn, real._version
                self._own_version = self._version

    def _refuse_if_dirty(self) -> None:
        """`ctx.mark_dirty` adds a step to the stand-in's history that neither the op nor the real logits have."""
        with torch._C.DisableTorchFunctionSubclass():
            if self._node is not None and self._version != self._own_version:
                raise TypeError(_NO_GRADIENT.format("changes its logits in place in"))

    def _read_below_autograd(self) -> Tensor:
        """A custom autograd Function took the stand-in itself as its input, and will send it a real gradient."""
        assert self._real is not None
        if self._node is not None and self._node.replay is None:
            if self._real._version != self._real_version:
                raise TypeError(_NO_GRADIENT.format("changes its logits through a view and then hands them to"))
            run = partial(_run_steps, self._source.autocast, self._source.run, self._steps)
            self._node.replay = partial(replayed_gradients, self._source.inputs, run)
        return self._real.detach()


def _register(hooks: Sequence[Step], results: Any) -> None:
    for hook in hooks:
        for x in tree_leaves(results):
            if isinstance(x, Tensor) and x.requires_grad:
                x.register_hook(hook)


def _run_steps(autocast: Any, run: Callable[[HeadInputs], Tensor], steps: Sequence[Step], inputs: HeadInputs) -> Tensor:
    with autocast():
        logits = run(inputs)
    for step in steps:
        logits = step(logits)
    return logits


class _Source:
    """One call of a head, shared by every stand-in that stems from it."""

    def __init__(self, inputs: HeadInputs, run: Callable[[HeadInputs], Tensor], on_read: Callable[[str], None]) -> None:
        self.inputs, self.run, self.on_read = inputs, run, on_read
        self.grad_enabled, self.inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        device = inputs.hidden.device.type
        casts, dtype = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
        self.autocast = partial(torch.autocast, device, dtype, casts)
        self.dtype = dtype if casts and inputs.weight is not None else inputs.hidden.dtype
        self.wrapped = False  # whether DDP, FSDP or DeepSpeed counts on a backward pass through the stand-ins
        self.watch = ChangeWatch(inputs.tensors)
        self.references: list[weakref.ref[DeferredLogits]] = []

    def new_stand_in(
        self, shape: Sequence[int], like: Tensor, parent: DeferredLogits | None, upstream: Sequence[Tensor] = ()
    ) -> DeferredLogits:
        make = partial(Tensor._make_wrapper_subclass, DeferredLogits, shape, dtype=like.dtype, device=like.device)
        result = Placeholder.apply(make, parent, *self.inputs.tensors.values(), *upstream)
        result._source, result._parent = self, parent
        result._node = result.grad_fn
        self.references.append(weakref.ref(result))
        return result

    def stand_ins(self) -> list[DeferredLogits]:
        """Those that are still in use, each after its parent."""
        return [logits for reference in self.references if (logits := reference()) is not None]

    def tied_inputs(self) -> HeadInputs:
        if name := self.watch.changed():
            raise RuntimeError(
                f"the output layer's {name} has changed in place since the forward pass, and logitless never "
                "computed that pass's logits; to keep logits for later, keep logits[...], which computes them"
            )
        if not self.wrapped:
            return self.inputs
        hooked = [logits for logits in self.stand_ins() if logits._node is not None]
        parents = {id(logits._parent) for logits in hooked}  # backward reaches these through their children
        tied = tie(self.inputs.tensors, [logits for logits in hooked if id(logits) not in parents])
        return replace(self.inputs, **tied)

    def compute(self, operation: str) -> None:
        """Makes every stand-in real at once, before the reader can change in place what another one stems from."""
        with torch.inference_mode(self.inference), torch.set_grad_enabled(self.grad_enabled):
            inputs = self.tied_inputs()
            self.on_read(operation)
            pending = self.stand_ins()
            while pending:  # popping frees each intermediate result as soon as the model's own code would
                logits = pending.pop(0)
                parent, logits._parent = logits._parent, None
                if parent is None:
                    real = _run_steps(self.autocast, self.run, (), inputs)
                else:
                    assert parent._real is not None
                    real = logits._steps[-1](parent._real)
                _register(logits._scaling_hooks, real)
                logits._real, logits._real_version = real, None if real.is_inference() else real._version


# In a compiled model, the few operations after the head then run eagerly, where they can be recorded.
torch._dynamo.config.nontraceable_tensor_subclasses.add(DeferredLogits)
