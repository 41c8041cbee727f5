"""The stand-in for logits: a tensor that gives the values and gradients of the real ones, or an error.

Each operation on it is looked up in the table. One that is not there has the real logits computed, and runs on them.
The stand-ins that stem from one call of a head then move together through three states:

    pending    there are no real logits
    read       they exist, and still are what the descriptions say, so the op goes on computing their log-probs
    exposed    someone may have changed them, so every operation runs on them

A checkpoint that is given a stand-in runs its function again in backward, and must see the same tensors saved, although
the state has moved on. So whatever a stand-in does there is saved outside the checkpoint.
"""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, wraps
from operator import itemgetter
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.hooks import RemovableHandle

from logitless import LogProbs, Teacher

from . import table
from .changes import ChangeWatch
from .graph import (
    SCALES_GRADIENTS,
    WRAPPERS,
    Forwarded,
    Hook,
    Placeholder,
    attach,
    calling_module,
    inside_function,
    saving_as_under,
    saving_hooks,
)
from .head import HeadInputs
from .obstacles import why_torch_does_not_fit
from .scoring import Habit, LossFunction, Passes, Scorer
from .tape import Mode, Step, play, recorded
from .virtual import Form, Layout, Tokens, Values, Virtual

Method = TypeVar("Method", bound=Callable[..., Any])

_METADATA = {
    *("shape", "size", "ndim", "dim", "ndimension", "numel", "nelement", "__len__", "stride", "storage_offset"),
    *("dtype", "element_size", "itemsize", "nbytes", "is_floating_point", "is_complex", "layout", "is_contiguous"),
    *("device", "get_device", "is_cuda", "is_cpu", "is_meta", "is_nested", "is_sparse", "is_quantized"),
    *("requires_grad", "is_leaf", "retains_grad", "is_inference", "_base", "_is_view"),
}
_COPIES = {"clone", "detach", "view_as"}  # how a wrapper's autograd Function passes its input on
_GIVE_NO_ACCESS = {"item", "tolist", "__repr__", "__format__", "equal", "allclose"}  # though their result is no tensor
_WAY_OUT = "pass logits[...] there, which computes them"
_CHANGED = (
    "the output layer's {} has changed in place since the forward pass, and logitless never computed that pass's "
    "logits; to keep logits for later, keep logits[...], which computes them"
)
_SCORED = (
    "logitless has computed a loss from these logits without making them, so its gradient does not pass through "
    "them. To hook, retain or ask for their gradient, compute them before the loss: add a forward hook to the output "
    "layer that returns output[...], or call the model without logitless"
)


def _entry(method: Method) -> Method:
    """For a public method of the stand-in, which neither the compiler nor a checkpoint may look into."""

    @wraps(method)
    def entered(self: "DeferredLogits", *args: Any, **kwargs: Any) -> Any:
        with self._call.outside_checkpoint():
            return method(self, *args, **kwargs)

    return torch.compiler.disable(entered)


class DeferredLogits(Tensor):
    """Logits that have a shape, a dtype and a device, but no memory until an operation needs it."""

    # Lets a host answer an operation, given as (name, operands, kwargs), from what it has scored. None declines.
    shortcut: Callable[[str, tuple, dict], Any] | None = None
    _call: "HeadOutputs"
    _virtual: Virtual
    _step: Step
    _real: Any = None  # a Tensor, once the call's logits exist
    _placeholder: Any  # the node that receives this tensor's gradient; None if it has none
    _history: Any = None  # the grad_fn that the real logits had when this tensor's gradient was last sent to them
    _own_version = 0  # what `_version` should be: only `_note_change` raises it

    @staticmethod
    def of_real(logits: Tensor, group: Any = None, defaults: dict[str, Any] | None = None) -> "DeferredLogits":
        """Logits that a head made for real, to be scored in the same way. `group` is the one that splits them."""
        if reason := why_torch_does_not_fit():
            raise RuntimeError(f"{reason}. Call linear_logprobs on the hidden states, or use another version of torch")
        call = HeadOutputs(lambda _: None)
        call.passes.logits_exist = call.passes.exposed = True
        head = HeadInputs(logits, None, group=group, defaults=defaults or {})
        virtual = Virtual.of_head(call.passes, head, logits.dtype)
        return call.stand_in(virtual, Step(lambda: logits, (), Mode.now(logits.device)), (), logits)

    @property
    def computed(self) -> bool:
        """Whether the real logits exist."""
        return self._real is not None

    @property
    def fused(self) -> bool:
        """Whether `logprobs` and `token_loss` work from the head's inputs, and so give the same bits in every pass."""
        x = self._virtual
        return self._call.is_described() and x.values.form is Form.LOGITS and x.is_vocabulary(-1)

    @_entry
    def logprobs(self, labels: Tensor | None, **options: Any) -> LogProbs:
        """`linear_logprobs` of these logits. Every per-token tensor, in and out, is laid out like them."""
        if not self._can_fuse(options):
            return self._real_scorer().logprobs(labels, options)
        if self._call.passes.hooked:
            return _with_log_probs(self._real_scorer().logprobs(labels, options), self._bare_log_probs(labels, options))
        out = self._call.passes.scorer(self._virtual).logprobs(labels, options)
        return LogProbs(*self._attached(list(vars(out).values())))

    @_entry
    def token_loss(
        self, labels: Tensor | None, loss_fn: LossFunction, *per_token: Tensor, **options: Any
    ) -> tuple[Tensor, LogProbs]:
        """`linear_token_loss` of these logits. Every per-token tensor, in and out, is laid out like them."""
        if not self._can_fuse(options):
            return self._real_scorer().token_loss(labels, loss_fn, per_token, options)
        if self._call.passes.hooked and (log_probs := self._bare_log_probs(labels, options)) is not None:

            def on_fused_values(out: LogProbs, values: Tensor, *rest: Tensor) -> Tensor:
                return loss_fn(_with_log_probs(out, values), *rest)

            loss, out = self._real_scorer().token_loss(labels, on_fused_values, (log_probs, *per_token), options)
            return loss, replace(out, log_probs=log_probs)
        if self._call.passes.hooked:
            return self._real_scorer().token_loss(labels, loss_fn, per_token, options)
        loss, out = self._call.passes.scorer(self._virtual).token_loss(labels, loss_fn, per_token, options)
        return self._attached([loss])[0], out

    @torch.compiler.disable
    def as_teacher(self) -> Teacher:
        """These logits as another call's `teacher`, whose hidden states are laid out like them."""
        if not self.fused or self._virtual.values.scale is not None:
            raise ValueError(
                "model cannot be a Teacher: its logits are more than one matmul, a scale and a softcap. Merge any "
                "adapter on its output layer, and remove any hook that changes the logits"
            )
        return self._call.passes.scorer(self._virtual).as_teacher()

    @torch.compiler.disable
    def materialize(self, operation: str = "materialize") -> Tensor:
        """The logits themselves, computed on the first call."""
        real = self._read(operation)
        self._call.passes.exposed = True
        return real

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        function, name = table.identify(function)
        kwargs = kwargs or {}
        stand_ins = [x for x in (*args, *kwargs.values()) if isinstance(x, DeferredLogits)]
        if args and stand_ins and (self := stand_ins[0]) is args[0]:
            if (
                name in _METADATA and not self._call.passes.exposed or name.startswith("_backward_hooks")
            ):  # autograd's own
                with torch._C.DisableTorchFunctionSubclass():
                    return function(*args, **kwargs)
            if name in ("grad_fn", ".grad"):
                return self._watched_grad_fn() if name == "grad_fn" else self._grad_of_real()
            if name == "register_hook" and (caller := calling_module()).startswith((*WRAPPERS, SCALES_GRADIENTS)):
                return self._add_wrappers_hook(args[1], scales=caller == SCALES_GRADIENTS)
            if self.shortcut and not self.computed and (answer := self.shortcut(name, args[1:], kwargs)) is not None:
                return answer
        if not stand_ins:  # they are in a list
            return _on_real_logits(function, name, args, kwargs)
        with stand_ins[0]._call.outside_checkpoint():
            result = stand_ins[0]._understood(function, name, args, kwargs, stand_ins)
            return _on_real_logits(function, name, args, kwargs) if result is None else result

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached by what bypasses `__torch_function__`, such as an operation of another tensor subclass."""
        raise TypeError(f"logits that logitless has not computed reached {function} unseen; {_WAY_OUT}")

    # Without the real logits

    def _understood(
        self, function: Any, name: str, args: tuple, kwargs: dict, stand_ins: list["DeferredLogits"]
    ) -> Any:
        """The operation's result by way of the table, or None."""
        call = self._call
        # A recomputation must get stand-ins where its forward pass did. `detach` is how it saves a tensor.
        is_tracked = call.is_described() or call.was_checkpointed and name != "detach"
        if not is_tracked or any(x._call is not call for x in stand_ins):
            return None
        if inside_function():
            is_wrappers = name in _COPIES and not self.computed and calling_module().startswith(WRAPPERS)
            return self._through_wrapper() if is_wrappers else None
        for x in stand_ins:
            x._refuse_if_dirty()
        values = self._virtual.values
        args, kwargs = tuple(map(_described, args)), {key: _described(x) for key, x in kwargs.items()}
        result = table.apply(name, args, kwargs)
        if isinstance(result, Tensor):
            return self._attached([result])[0]
        if isinstance(result, tuple) and result and isinstance(result[0], Tensor):
            return type(result)(self._attached(result))
        in_place = self._virtual.values is not values
        if result is self._virtual and not in_place:
            return self
        if not isinstance(result, Virtual | tuple):
            return result

        parents, mode = tuple(x._step for x in stand_ins), Mode.now(self._virtual.device)
        step = Step(recorded(function, name, args, kwargs), parents, mode, in_place=in_place)
        real = call.run(step, stand_ins)
        if in_place:
            self._note_change()
            self._forward_gradient()
            return self
        if isinstance(result, Virtual):
            return call.stand_in(result, step, stand_ins, real)
        picks = [Step(itemgetter(i), (step,), mode) for i in range(len(result))]
        call.tape += picks if real is None else []
        return tuple(call.stand_in(result[i], pick, stand_ins, real and real[i]) for i, pick in enumerate(picks))

    def _through_wrapper(self) -> "DeferredLogits":
        """The output of a wrapper's autograd Function, whose gradient autograd will hand on to this tensor."""
        step = Step(lambda real: real, (self._step,), self._step.mode)
        self._call.run(step, [self])
        self._call.is_wrapped = True
        result = self._call.stand_in(self._virtual, step, (), None)
        result._placeholder = self._placeholder
        return result

    def _add_wrappers_hook(self, hook: Hook, scales: bool) -> RemovableHandle:
        """It goes on whatever is computed from these logits from now on."""
        if not scales:
            self._call.passes.gather_hooks.append(hook)
        handle = RemovableHandle(self._step.hooks)
        self._step.hooks[handle.id] = hook
        if self.computed:
            self._real.register_hook(hook)
        return handle

    def _attached(self, results: Sequence[Any]) -> list[Any]:
        """The op's results, with the wrappers' hooks and Functions that their gradients would have passed here."""
        results, call = list(results), self._call
        places = [i for i, x in enumerate(results) if isinstance(x, Tensor) and x.requires_grad]
        if not places:
            return results
        hooks = call.passes.gather_hooks[::-1]
        for step in self._step.lineage():
            step.scored = True
            hooks += [hook for hook in step.hooks.values() if hook not in call.passes.gather_hooks]
        if hooks or call.is_wrapped:
            attached = attach([results[i] for i in places], hooks, [self] if call.is_wrapped else [])
            for place, x in zip(places, attached, strict=True):
                results[place] = x
        return results

    def _can_fuse(self, options: dict[str, Any]) -> bool:
        self._refuse_if_dirty()
        caps_after_scale = options.get("softcap") is not None and self._virtual.values.scale is not None
        return self.fused and not caps_after_scale

    def _bare_log_probs(self, labels: Tensor | None, options: dict[str, Any]) -> Tensor | None:
        with torch.no_grad():
            return self._call.passes.scorer(self._virtual).logprobs(labels, options).log_probs

    # With them

    def _read(self, operation: str) -> Tensor:
        self._refuse_if_dirty()
        in_function = inside_function()
        if not self.computed:
            with self._call.outside_checkpoint():
                self._call.compute(operation, in_function)
        if not in_function:
            return self._real
        # A custom autograd Function may have taken this tensor itself as its input, and will send it a gradient.
        if self._real.requires_grad and (self._placeholder is None or self._history is not self._real.grad_fn):
            raise TypeError(f"logits that were changed through a view reached a torch.autograd.Function; {_WAY_OUT}")
        self._call.passes.exposed = True
        return self._real.detach()

    def _real_scorer(self) -> Scorer:
        real, x = self._read("logprobs"), self._virtual
        group = x.values.head.group if x.layout is Layout.SHARD else None
        if x.layout is Layout.SHARD and (mesh := x.values.head.mesh) is not None:
            from torch.distributed.tensor import DTensor, Shard

            meta = torch.empty(*real.shape[:-1], x.values.head.logits_shape[-1], device="meta")
            real = DTensor.from_local(real, mesh, [Shard(real.ndim - 1)], shape=meta.shape, stride=meta.stride())
        real = real.full_tensor() if hasattr(real, "full_tensor") else real
        real = real.float() if real.dtype == torch.float64 else real
        head = HeadInputs(real, None, group=group, defaults=x.values.head.defaults)
        tokens = Tokens(tuple(real.shape[:-1]), real.shape[:-1].numel())
        return Scorer(Values(head), tokens, real.device, autocast=None, requires_grad=True)

    def _forward_gradient(self) -> None:
        """An autograd Function that is given this tensor from now on must send its gradient to the real logits."""
        real = self._real
        if real is None or not real.requires_grad or real.is_inference():
            return
        # torch refuses the history of one of several views whose base has changed since, and so any use of it.
        with contextlib.suppress(RuntimeError), torch.inference_mode(False), torch.enable_grad():
            if self._placeholder is None or self._history is not real.grad_fn:
                # The values stay as they are, so whoever has saved this tensor must not take it for changed.
                with torch._C.DisableTorchFunctionSubclass(), torch.autograd._unsafe_preserve_version_counter(self):
                    self._placeholder, self._history = Forwarded.apply(self, real).grad_fn, real.grad_fn

    def _note_change(self) -> None:
        """Raises the version of each view of these logits, so that autograd refuses one that it has saved."""
        with torch._C.DisableTorchFunctionSubclass():
            for x in self._call.live():
                if x._virtual.memory is self._virtual.memory:
                    torch.autograd.graph.increment_version(x)
                    x._own_version += 1

    def _refuse_if_dirty(self) -> None:
        """`ctx.mark_dirty` adds a step to this tensor's history that neither the op nor the real logits have."""
        if self._placeholder is not None:
            with torch._C.DisableTorchFunctionSubclass():
                if self._version != self._own_version:
                    raise TypeError(f"a torch.autograd.Function has changed the logits in place; {_WAY_OUT}")

    # Their gradient

    def _for_gradient(self, operation: str) -> Tensor:
        """The real logits, for a caller who wants to see or change their gradient."""
        if self._step.scored:
            raise RuntimeError(_SCORED)
        real = self._read(operation)
        self._call.passes.hooked = True
        return real

    def _grad_of_real(self) -> Tensor | None:
        with torch._C.DisableTorchFunctionSubclass():
            if self.retains_grad:  # set by `backward(inputs=...)`, which torch 2.9 hides from `__torch_function__`
                raise RuntimeError(_SCORED)
        return self._real.grad if self.computed else None

    def _watched_grad_fn(self) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            node = self.grad_fn
        reference = weakref.ref(self)

        def register(method: str, hook: Callable[..., Any]) -> RemovableHandle:
            if (logits := reference()) is None:
                raise RuntimeError(_SCORED)
            return getattr(logits._for_gradient(method).grad_fn, method)(hook)

        if self.computed and not self._step.scored and (self._call.passes.exposed or self._call.passes.hooked):
            return self._real.grad_fn
        if node is not None:
            vars(node).update({method: partial(register, method) for method in ("register_hook", "register_prehook")})
        return node


class DeferredDTensor(DeferredLogits):
    """The logits of a tensor-parallel head. They pass for a DTensor, since code that handles one asks `isinstance`."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        from torch.distributed.tensor import DTensor

        return DTensor

    @property
    def device_mesh(self) -> Any:
        return self._virtual.values.head.mesh

    @property
    def placements(self) -> tuple[Any, ...]:
        from torch.distributed.tensor import Replicate, Shard

        if self.computed:
            return self._real.placements
        return (Shard(self._virtual.axis) if self._virtual.layout is Layout.DTENSOR_SHARD else Replicate(),)

    def __getattr__(self, name: str) -> Any:
        if name in ("_spec", "_local_tensor"):
            return getattr(self.materialize(name), name)
        if name not in ("redistribute", "to_local", "full_tensor"):
            raise AttributeError(name)
        return lambda *args, **kwargs: self.__torch_function__(getattr(self.__class__, name), (), (self, *args), kwargs)


class HeadOutputs:
    """What one call of a head returned, and every stand-in that stems from that."""

    def __init__(self, on_read: Callable[[str], None], habit: Habit | None = None) -> None:
        self.on_read = on_read
        self.passes = Passes(habit or Habit())
        self.tape: list[Step] = []
        self.inputs: list[Tensor] = []  # of each matmul of the head: its own, and an adapter's
        self.references: list[weakref.ref[DeferredLogits]] = []
        self.saving_hooks = saving_hooks()
        self.was_checkpointed = False  # whether a stand-in was used under other saving hooks before being exposed
        self.is_wrapped = False  # whether a wrapper's autograd Function counts on a gradient through the stand-ins

    def add(self, inputs: HeadInputs, run: Callable[[HeadInputs], Tensor]) -> Tensor:
        """The stand-in for the matmul `run(inputs)`, or its real result if an earlier matmul's exists."""
        if self.passes.logits_exist:
            return run(inputs)
        mode = Mode.now(inputs.hidden.device)
        if inputs.hidden.is_inference():  # it has no version that would show a change in place
            inputs = replace(inputs, hidden=inputs.hidden.clone())
        if not mode.grad:  # the logits are constants, wherever they are scored
            inputs = inputs.map(Tensor.detach)
        step = Step(run, (), mode, head=inputs)
        if not self.tape:
            self.passes.autocast = mode.autocast
        self.tape.append(step)
        self.inputs += inputs.tensors.values()
        self.passes.watches.append(ChangeWatch(inputs.tensors, _CHANGED))
        virtual = Virtual.of_head(self.passes, inputs, mode.autocast or inputs.hidden.dtype)
        return self.stand_in(virtual, step, (), None)

    def stand_in(
        self, virtual: Virtual, step: Step, parents: Sequence[DeferredLogits], real: Tensor | None
    ) -> DeferredLogits:
        make = partial(_without_memory, virtual)
        if virtual.is_differentiated and real is None:
            result = Placeholder.apply(make, len(parents), *parents, *self.inputs)
        else:
            result = make()
        with torch._C.DisableTorchFunctionSubclass():
            result._placeholder = result.grad_fn
        result._call, result._virtual, result._step, result._real = self, virtual, step, real
        result._forward_gradient()
        self.references.append(weakref.ref(result))
        return result

    def live(self) -> list[DeferredLogits]:
        return [x for reference in self.references if (x := reference()) is not None]

    def outside_checkpoint(self) -> contextlib.AbstractContextManager[None]:
        """Logits that were exposed from the start behave the same each time, so a checkpoint may have those."""
        if saving_hooks() in (None, self.saving_hooks) or self.passes.exposed and not self.was_checkpointed:
            return contextlib.nullcontext()
        self.was_checkpointed = True
        return saving_as_under(self.saving_hooks)

    def is_described(self) -> bool:
        """Whether the descriptions hold, and can be scored."""
        if self.passes.logits_exist and not self.passes.exposed:
            self.passes.exposed = any(watch.changed() for watch in self.passes.watches)
        return not self.passes.exposed

    def run(self, step: Step, parents: Sequence[DeferredLogits]) -> Any:
        """Runs the step if the real logits exist, and otherwise keeps it for then."""
        if self.passes.logits_exist:
            return step.run(*(x._read("") for x in parents))
        self.tape.append(step)
        return None

    def compute(self, operation: str, in_function: bool) -> None:
        """Makes every stand-in real at once, before the reader can change in place what another one stems from."""
        for watch in self.passes.watches:
            watch.check()
        self.on_read(operation)
        live = self.live()
        with_gradient = [x for x in live if x._placeholder is not None]

        gradients_seen: list[Tensor] = []

        def after_head(logits: Tensor) -> Tensor:
            if not (logits.requires_grad and (self.is_wrapped or in_function)):
                return logits
            note = [lambda grad: gradients_seen.append(grad.new_empty(0))]
            return attach([logits], note, with_gradient if self.is_wrapped else [])[0]

        reals, aliases = play(self.tape, {x._step for x in live}, after_head)
        for x in live:
            x._real = reals[x._step]
        for x in with_gradient:
            if in_function:
                x._placeholder.differentiate = self._differentiator(x, aliases, gradients_seen)
            x._forward_gradient()
        self.passes.logits_exist, self.tape = True, []

    def _differentiator(self, x: DeferredLogits, aliases: list[Tensor], gradients_seen: list[Tensor]) -> Callable:
        """From the gradient of `x` to those of the head's inputs, in a backward pass of its own."""
        tape, step, gather_hooks, edge = self.tape, x._step, self.passes.gather_hooks, None
        with contextlib.suppress(RuntimeError):  # see _forward_gradient
            edge = torch.autograd.graph.get_gradient_edge(x._real)

        def differentiate(grad: Tensor) -> list[Tensor | None]:
            for hook in gather_hooks[::-1]:  # FSDP must first hear of backward from the outer pass
                hook(grad)
            output: Any = edge
            inputs = aliases
            if gradients_seen or edge is None:  # another use of the real logits may have freed their graph
                reals, inputs = play(tape, {step})
                output = reals[step]
            wanted = [tensor for tensor in inputs if tensor.requires_grad]
            found = iter(torch.autograd.grad([output], wanted, [grad], retain_graph=True, allow_unused=True))
            return [next(found) if tensor.requires_grad else None for tensor in inputs]

        return differentiate


def _on_real_logits(function: Any, name: str, args: tuple, kwargs: dict[str, Any]) -> Any:
    stand_ins = [x for x in tree_leaves((args, kwargs)) if isinstance(x, DeferredLogits)]
    watched = {"register_hook": args[:1], "retain_grad": args[:1], "grad": args[1:2], "backward": kwargs.get("inputs")}
    for x in tree_leaves(watched.get(name)):
        if isinstance(x, DeferredLogits):
            x._for_gradient(name)
    real_args, real_kwargs = tree_map_only(DeferredLogits, lambda x: x._read(name), (args, kwargs))
    versions = [_version(x._real) for x in stand_ins]
    result = function(*real_args, **real_kwargs)
    for x, version in zip(stand_ins, versions, strict=True):
        if is_changed := _version(x._real) != version:
            x._note_change()
        if is_changed or name not in watched and not _gives_no_access(name, result, x._real):
            x._call.passes.exposed = True
            if inside_function():
                x._history = x._real.grad_fn  # autograd makes a view's anew after each change
            else:
                x._forward_gradient()
        if result is x._real and (x._step.scored or name == "requires_grad_"):
            return x  # which goes on refusing hooks, and is the type that nn.Parameter expects
    return result


def _gives_no_access(name: str, result: Any, real: Tensor) -> bool:
    """Whether the result of an operation is sure to leave no way to change `real`."""
    if type(real) is not Tensor:
        return False
    return name in _GIVE_NO_ACCESS or all(
        type(x) is Tensor and x.layout == torch.strided and x.untyped_storage() is not real.untyped_storage()
        for x in tree_leaves(result)
    )


def _described(x: Any) -> Any:
    return x._virtual if isinstance(x, DeferredLogits) else x


def _version(x: Tensor) -> int | None:
    return None if x.is_inference() else x._version


def _with_log_probs(out: LogProbs, values: Tensor | None) -> LogProbs:
    """`out` with its own gradients, and these values for its log-probs."""
    if values is None:
        return out
    change = (out.log_probs - out.log_probs.detach()).nan_to_num(0.0)  # NaN for a banned label
    return replace(out, log_probs=values + change)


def _without_memory(x: Virtual) -> Any:
    kind = DeferredDTensor if x.layout in (Layout.DTENSOR_WHOLE, Layout.DTENSOR_SHARD) else DeferredLogits
    meta = x.meta
    result = Tensor._make_wrapper_subclass(
        kind, meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype, device=x.device
    )
    with torch._C.DisableTorchFunctionSubclass():  # for compiled code that takes its address, as to_dlpack does
        message = f"logitless has not computed these logits, so they have no address; {_WAY_OUT}"
        torch._C._set_storage_data_ptr_access_error_msg(result.untyped_storage()._cdata, message)
    return result
