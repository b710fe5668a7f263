"""Wrappers for the operators that need an answer even when their inputs are unknown."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from memkit.backends.null.values import deferring, made_up
from memkit.backends.null.values.operator import Args, Effort, Kwargs
from memkit.backends.null.values.recipes import MOST_DEFERRED, is_plain
from memkit.backends.null.values.signature import flatten, tensors_at
from memkit.backends.null.values.store import CODES, EXACT, MADE_UP, UNKNOWN, is_float, is_small
from memkit.backends.null.values.wrapper import Wrapper, pair_up
from memkit.common.sizes import MOST_FLOATS, MOST_INTEGERS
from memkit.compat import dispatcher, operators
from memkit.compat.tensors import coo_parts

Keys = torch.DispatchKeySet
_MOST_EXPERTS = 1024
_MASKS = (torch.bool, torch.uint8)
_LARGEST_COPY = 2**20  # as in csrc/copy.c


class AnsweringWrapper(Wrapper):
    """The base of all that do more than pass unknown inputs on as unknown outputs."""

    needs_every_call = True

    def has_nothing_to_compute(self, args: Args) -> bool:
        return False

    @contextmanager
    def kernel_reads(self, value: int) -> Iterator[bool]:
        """Makes the kernel's own reads of unknown integers find `value`.

        Yields False inside another such block: its value stands, and its operator reports the read.
        """
        preset_read = self.context.runtime.preset_read
        outer = preset_read(value)  # negative if there was none
        if outer >= 0:
            preset_read(outer)
        try:
            yield outer < 0
        finally:
            preset_read(outer)


class Decision(AnsweringWrapper):
    """Selections and comparisons: on unknown inputs they run on made-up values."""

    needs_every_call = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # That takes time, so large ones are made up only for what picks positions, as routers do.
        only_a_value = self.signature.name in ("max", "min") and self.signature.results == 1
        picks = self.signature.name in made_up.SELECTING and not only_a_value
        self._largest_made_now = MOST_INTEGERS if picks else MOST_FLOATS
        self.largest_made_up = MOST_DEFERRED if picks else MOST_FLOATS

    def evaluate(self, keys: Keys, args: Args, kwargs: Kwargs) -> Any:
        inputs = tensors_at(self.signature.reads, args, kwargs)
        certainty = self.lowest_certainty(inputs)
        most = self._largest_made_now if self.context.effort is Effort.FULL else 0
        if certainty == UNKNOWN and any(tensor.numel() > most for tensor in inputs):
            scores = inputs[0]
            is_router = most and len(inputs) == 1 and scores.shape[-1] <= _MOST_EXPERTS
            may_wait = is_router and scores.numel() <= self.largest_made_up and is_float(scores)
            if may_wait and deferring.give_made_up_values(self, scores):
                sources = deferring.find_sources(self, inputs, or_weights=True)
                self.store.forget(scores)  # nothing else is to follow from it
                if sources:
                    return self.defer(keys, args, kwargs, sources)
            return self.launch(keys, args, kwargs)
        result = self.compute(keys, args, kwargs, self.host_copies(inputs), max(certainty, MADE_UP))
        if certainty == UNKNOWN:
            self.context.caveats.decided_sizes.append(flatten([result])[0].numel())
        return result


class Reduction(AnsweringWrapper):
    """Reductions that have a likely answer."""

    def evaluate(self, keys: Keys, args: Args, kwargs: Kwargs) -> Any:
        if self.lowest_certainty(tensors_at(self.signature.reads, args, kwargs)) != UNKNOWN:
            return super().evaluate(keys, args, kwargs)
        result = self.launch(keys, args, kwargs)
        likely = made_up.likely_reduction(self.signature.name, args)
        self.store.write(result, torch.tensor(likely, device="cpu"), MADE_UP)
        return result


class OverflowCheck(AnsweringWrapper):
    """GradScaler's check. Unknown gradients are taken to be finite, so that the optimizer steps."""

    def evaluate(self, keys: Keys, args: Args, kwargs: Kwargs) -> Any:
        gradients, found_inf = args[:2]
        are_known = self.lowest_certainty(gradients) != UNKNOWN
        if are_known or self.store.certainty(found_inf) == UNKNOWN:
            return super().evaluate(keys, args, kwargs)
        before = self.store.read(found_inf)
        self.launch(keys, args, kwargs)
        self.store.write(found_inf, before, MADE_UP)
        return None


class Read(AnsweringWrapper):
    """`item` and `equal`, which hand a device value to Python."""

    may_defer = False

    def evaluate(self, keys: Keys, args: Args, kwargs: Kwargs) -> Any:
        fetched = {id(tensor): self.fetch(tensor) for tensor in args}
        with self.kernel_reads(0) as outermost:
            from_kernel = self.run_kernel(keys, args, kwargs)
        certainty = min(certainty for _, certainty in fetched.values())
        if outermost and certainty != EXACT:
            self.context.caveats.add_made_up_read()
        if certainty != UNKNOWN:
            self.context.caveats.known_reads[args[0].dtype] += (
                not is_float(args[0]) or certainty == EXACT
            )
            values = {key: value for key, (value, _) in fetched.items() if value is not None}
            return self.on_cpu(args, kwargs, values)
        if self.signature.name == "equal" and max(t.numel() for t in args) > MOST_INTEGERS:
            return args[0].is_set_to(args[1])  # too large to make up, so equal only to itself
        if not outermost:  # another operator has preset this read
            return from_kernel
        return self.on_cpu(args, kwargs, self.host_copies(list(args)))


class Closeness(AnsweringWrapper):
    """`allclose`. In a healthy run a check passes, torch's own in some backward passes too."""

    may_defer = False

    def evaluate(self, keys: Keys, args: Args, kwargs: Kwargs) -> Any:
        recipes = self.context.recipes
        are_known = all(self.store.certainty(t) != UNKNOWN or recipes.find(t) for t in args[:2])
        return self.run_kernel(keys, args, kwargs) or not are_known


class Copy(AnsweringWrapper):
    """`copy_`, which is a read when its target is on the host."""

    needs_every_call = False

    def has_nothing_to_compute(self, args: Args) -> bool:
        if not args[0].is_cuda:
            return False
        target, source = args[:2]
        if not is_small(target):
            is_full = self.context.effort is Effort.FULL
            is_upload = isinstance(source, Tensor) and source.is_cpu and source.numel() > 1
            if not is_full or (is_upload and (is_float(source) or source.dtype in CODES)):
                return True
        return Wrapper.has_nothing_to_compute(self, args)

    def defer(self, keys: Keys, args: Args, kwargs: Kwargs, sources: deferring.Sources) -> Any:
        if args[0].is_cuda:
            return super().defer(keys, args, kwargs, sources)
        return self.evaluate(keys, args, kwargs)

    def evaluate(self, keys: Keys, args: Args, kwargs: Kwargs) -> Any:
        target, source = args[:2]
        if target.is_cuda and self._is_unread_weight(source):
            return self.launch(keys, args, kwargs)
        if target.is_cuda and _is_plain_upload(target, source):
            return self.run_kernel(keys, args, kwargs)  # cudaMemcpy brings the value along
        if target.is_cuda:
            return super().evaluate(keys, args, kwargs)
        # Large floats are weights or activations, on their way to a file or an optimizer.
        is_worth_it = not target.is_meta and (is_small(source) or not is_float(source))
        value, certainty = (
            self.fetch(source) if is_worth_it else (None, self.store.certainty(source))
        )
        # Even exact ones: a checkpoint of a small model must not pass for a real run's.
        if source.numel() > 1 and (is_float(source) or source.itemsize == 1):
            self.context.caveats.on_download()
        with self.kernel_reads(0) as outermost:
            result = self.run_kernel(keys, args, kwargs)
        if certainty != EXACT and outermost and not target.is_meta:
            self.context.caveats.add_made_up_read()
            if target.numel() > 1:  # more than a loss to be logged
                self.context.caveats.made_up_on_host = True
        if value is not None:
            self.context.caveats.known_reads["copy"] += not is_float(source)
            target.copy_(value)
        elif not target.is_meta and (certainty != UNKNOWN or is_small(source)):
            target.copy_(self.host_copies([source])[id(source)])
        return result

    def _is_unread_weight(self, source: object) -> bool:
        """Its zeros must not count as exact, or a router would send every token to one expert."""
        if not (self.context.caveats.has_unread_weights and isinstance(source, Tensor)):
            return False
        return source.is_cpu and is_float(source) and source.numel() > 8 and not _any_byte(source)


def _any_byte(tensor: Tensor) -> bool:
    return bool(tensor.contiguous().view(torch.uint8).any())


def _is_plain_upload(target: Tensor, source: object) -> bool:
    """True if torch does it with one small cudaMemcpy, and no kernel that converts."""
    return (
        isinstance(source, Tensor)
        and source.is_cpu
        and (source.dtype, source.shape) == (target.dtype, target.shape)
        and target.is_contiguous()
        and target.nbytes <= _LARGEST_COPY
        and not (target.is_complex() or source.is_neg() or target.is_neg())
    )


class DataDependentShape(AnsweringWrapper):
    """`nonzero` and `unique`: the kernel sizes its output by a count that it reads back."""

    may_defer = False

    def evaluate(self, keys: Keys, args: Args, kwargs: Kwargs) -> Any:
        source, certainty = self.fetch(args[0])
        expected = None
        if source is not None:
            with suppress(RuntimeError):  # a dtype that the CPU's kernel lacks
                functional = {name: value for name, value in kwargs.items() if name != "out"}
                expected = self.op.overloadpacket(source, *args[1:], **functional)
        with self.kernel_reads(self.count(args, kwargs, expected)) as outermost:
            result = self.launch(keys, args, kwargs)
        if outermost and (certainty != EXACT or expected is None):
            self.context.caveats.add_made_up_shape()
        log, count = self.context.caveats, args[0].numel()
        if certainty == UNKNOWN or (certainty != EXACT and count in log.decided_sizes):
            log.on_length_made_up(len(flatten([result if expected is None else expected])[0]))
        if expected is None:
            return result
        log.known_reads["count"] += 1
        # What is picked under no_grad is for a metric, and the most that could be is a bound.
        is_a_guess = certainty != EXACT and count in log.decided_sizes and torch.is_grad_enabled()
        if is_a_guess and self.signature.name == "nonzero" and len(expected) < count:
            log.on_made_up_size()
        # Not every kernel's read is a plain count: for booleans, `unique` reads how many are true.
        values = pair_up(result, expected)
        for output in flatten([result]):
            if output.numel() and values[id(output)].numel():
                output.resize_(values[id(output)].shape)
        self.store_outputs(flatten([result]), values, certainty)
        for output in flatten([result]):
            if not self.store.can_hold(output) and values[id(output)].shape == output.shape:
                deferring.keep_value(self, output, values[id(output)], certainty)
        return result

    def count(self, args: Args, kwargs: Kwargs, expected: Any) -> int:
        """The true count; for unknown data the largest possible, which errs towards more memory."""
        dim = None
        if self.signature.name.startswith("unique_dim"):
            dim = args[1]
        elif self.signature.name == "unique_consecutive" and len(args) > 3:
            dim = args[3]
        if expected is None:
            return int(args[0].numel() if dim is None else args[0].shape[dim])
        return int(flatten([expected])[0].shape[dim or 0])


class Repeating(AnsweringWrapper):
    """`repeat_interleave` reads the sum of its counts. Unknown ones are taken to be 1 each."""

    def evaluate(self, keys: Keys, args: Args, kwargs: Kwargs) -> Any:
        if self.store.certainty(args[0]) != UNKNOWN or kwargs.get("output_size") is not None:
            return super().evaluate(keys, args, kwargs)
        with self.kernel_reads(args[0].numel()):
            result = self.launch(keys, args, kwargs)
        self.context.caveats.add_made_up_shape()
        return result


class Lookup(Wrapper):
    """A known index beyond a table fails, as on a card, also if the table itself is unknown."""

    needs_every_call = True

    def has_nothing_to_compute(self, args: Args) -> bool:
        if self.context.effort is not Effort.NONE:
            for index, size in self._indices(args):
                self._check(index, size)
        return super().has_nothing_to_compute(args)

    def _indices(self, args: Args) -> Iterator[tuple[Tensor, int]]:
        table = args[0]
        if not is_plain(table) or not table.dim():
            return
        if self.signature.name != "index":
            yield args[2], table.shape[args[1]]
        elif not any(index is not None and index.dtype in _MASKS for index in args[1]):
            pairs = zip(args[1], table.shape, strict=False)
            yield from ((index, size) for index, size in pairs if index is not None)

    def _check(self, index: Tensor, size: int) -> None:
        if not index.numel() or is_float(index) or self.store.certainty(index) != EXACT:
            return
        with dispatcher.below_autograd():
            highest = int(self.store.read(index).max())
        if highest >= size:
            raise IndexError(
                f"index {highest} is out of range for a table of {size} entries, which on a GPU is "
                "a device-side assert; is the sequence longer than the model's context?"
            )


class Histogram(Wrapper):
    """Routers count tokens with `histc` on integers, which only the CUDA kernel accepts."""

    def on_cpu(self, args: Args, kwargs: Kwargs, copies: dict[int, Tensor], seed: int = 0) -> Any:
        if not is_float(args[0]):
            copies[id(args[0])] = copies[id(args[0])].double()
        return super().on_cpu(args, kwargs, copies, seed)


_SHAPED_BY_DATA = (
    "nonzero",
    *operators.UNIQUE,
    "unique_consecutive",
    "unique_dim",
    "unique_dim_consecutive",
)

SPECIAL_WRAPPERS: dict[str, type[Wrapper]] = {
    **dict.fromkeys(made_up.SELECTING | made_up.COMPARING, Decision),
    **dict.fromkeys(made_up.REDUCING, Reduction),
    **dict.fromkeys(_SHAPED_BY_DATA, DataDependentShape),
    operators.CHECK_FOR_OVERFLOW: OverflowCheck,
    operators.ITEM: Read,
    "equal": Read,
    "allclose": Closeness,
    "copy_": Copy,
    "histc": Histogram,
    "repeat_interleave": Repeating,
    **dict.fromkeys(("index_select", "gather", "index"), Lookup),
}


class Coalesce(AnsweringWrapper):
    """It keeps one row for each distinct index. If those are unknown, all are taken to differ."""

    def evaluate(self, keys: Keys, args: Args, kwargs: Kwargs) -> Any:
        indices, _ = coo_parts(args[0])
        known, certainty = self.fetch(indices)
        distinct = None if known is None or not known.numel() else torch.unique(known, dim=1)
        count = indices.shape[1] if distinct is None else distinct.shape[1]
        with self.kernel_reads(count):
            result = self.run_kernel(keys, args, kwargs)
        if certainty != EXACT:
            self.context.caveats.add_made_up_shape()
        new_indices, values = coo_parts(result)
        self.store.forget(values)
        if distinct is not None and distinct.shape == new_indices.shape:
            self.store.write(new_indices, distinct, certainty)
        else:
            self.store.forget(new_indices)
        return result
