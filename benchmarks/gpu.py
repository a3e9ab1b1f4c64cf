"""Times nearfar on a CUDA device beside eager and compiled PyTorch: `python -m benchmarks.gpu`."""

import argparse
import gc
import math
import multiprocessing
import os
import re
import statistics
import warnings
from dataclasses import replace
from functools import partial
from unittest import mock

import torch
import triton
from sklearn.datasets import load_digits

from benchmarks import tensors
from benchmarks.harness import Call, duration, print_table
from benchmarks.work import GROUPS as CPU_GROUPS
from benchmarks.work import Work
from nearfar.engines.gpu import all_pairs

COLUMNS = (
    "Work",
    "nearfar",
    "Eager",
    "Compiled",
    "Ratio",
    "Target",
    "Of bandwidth",
    "Error",
    "Peer's error",
    "Extra MiB",
)
# Peers run under PyTorch's default settings, in which TF32 is off.
warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")

_OURS = "nearfar"
_SAMPLES, _SAMPLE_SECONDS, _MOST_REPEATS = 7, 0.005, 200
_COSINE, _BANDWIDTH = "cosine_similarity", "90% of bandwidth"
_FALLBACK = "1.3x direct"
# Past this many pairs times coordinates, PyTorch's backward pass would crowd out the other warm-up processes.
_LARGEST_SHARED = 1 << 30


def _square(metric: str, n: int, d: int, target: str, **details) -> Work:
    return Work("cdist", metric, ((n, d), (n, d)), target, **details)


GROUPS = {
    "targets": [
        Work("paired", _COSINE, ((262_144, 768),) * 2, _BANDWIDTH),
        Work("paired", _COSINE, ((262_144, 768),) * 2, _BANDWIDTH, backward=True),
        *(_square("euclidean", 8192, d, "2.5x") for d in (3, 128, 768)),
        *(_square("cityblock", 8192, d, "4x") for d in (128, 768)),
        _square("euclidean", 4096, 128, "2x", backward=True),
        _square("cityblock", 4096, 128, "10x", backward=True),
    ],
    "uses": [
        *(replace(work, target="") for work in CPU_GROUPS["uses"]),
        Work("paired", _COSINE, ((8_000_000, 3),) * 2, ""),
        _square("euclidean", 8192, 768, "", dtype="float16"),
        _square(_COSINE, 8192, 768, ""),
        _square(_COSINE, 8192, 768, "", dtype="float16"),
        _square("minkowski", 4096, 128, "", keywords={"p": 1.7}),
    ],
    "small": [
        Work("paired", _COSINE, ((1, 768),) * 2, "eager"),
        Work("paired", "euclidean", ((1, 768),) * 2, "eager"),
        Work("vector_norm", "euclidean", ((768,),), "eager"),
        _square("euclidean", 32, 64, "eager"),
    ],
    "data": [
        *(
            _square(metric, 8192, 128, target, data=data)
            for metric in ("euclidean", "cosine")
            for data, target in (("shifted", "2.5x"), ("clusters", _FALLBACK), ("duplicates", _FALLBACK))
        ),
        _square("euclidean", 8192, 64, "2.5x", data="digits"),
        _square("euclidean", 4096, 128, _FALLBACK, data="clusters", backward=True),
    ],
}


def seconds(call: Call) -> float:
    """The median time of a call among many in a row: the device's time, or the host's if that is longer."""

    def sample(repeats: int) -> float:
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        call()  # keeps the device busy while the first timed call is prepared
        start.record()
        for _ in range(repeats):
            call()
        stop.record()
        stop.synchronize()
        return start.elapsed_time(stop) / 1e3 / repeats

    first = sample(1)
    if first > _SAMPLE_SECONDS * _SAMPLES:
        return first
    return statistics.median(sample(min(math.ceil(_SAMPLE_SECONDS / first), _MOST_REPEATS)) for _ in range(_SAMPLES))


def bandwidth() -> float:
    """Bytes read and written each second by a large copy."""
    source = torch.randn(1 << 28, device="cuda")
    return 2 * source.nbytes / seconds(partial(torch.empty_like(source).copy_, source))


def inputs_of(work: Work) -> list[torch.Tensor]:
    torch.manual_seed(0)
    if work.data == "normal":  # the host would take seconds to draw the largest
        arrays = [torch.randn(shape, device="cuda", dtype=getattr(torch, work.dtype)) for shape in work.shapes]
    elif work.data == "digits":  # drawn with replacement, as there are only 1,797
        digits = torch.tensor(load_digits().data, dtype=torch.float32, device="cuda")
        arrays = [digits[torch.randint(len(digits), shape[:1])] for shape in work.shapes]
    else:
        arrays = [torch.from_numpy(array).cuda() for array in work.arrays()]
    return [array.requires_grad_(work.backward) for array in arrays]


def _calls(work: Work, inputs: list[torch.Tensor]) -> dict[str, Call]:
    function, keywords = tensors.ours(work)
    functions = {_OURS: partial(function, **keywords)} | tensors.on_tensors(work)
    if "compiled product" in functions and work.shapes[0][-1] > 32:
        del functions["compiled"]  # the broadcast formula is far behind the product, and slow to compile
    if not work.backward:
        return {name: partial(one, *inputs) for name, one in functions.items()}
    upstream = torch.randn_like(functions[_OURS](*inputs))
    return {name: partial(tensors.with_backward, one, upstream, *inputs) for name, one in functions.items()}


def _without_products(call: Call) -> float:
    """The time of our direct kernels on the same call."""
    forget = all_pairs.forward_program.cache_clear, all_pairs.backward_program.cache_clear
    with mock.patch.object(all_pairs, "LEAST_PRODUCT_WORK", math.inf):
        for clear in forget:
            clear()
        time = seconds(call)
    for clear in forget:
        clear()
    return time


def with_extra_bytes(call: Call):
    """A call's result, and its peak memory beyond that."""
    gc.collect()  # tensors freed during the call would hide what it takes
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = call()
    outputs = result if isinstance(result, tuple) else (result,)
    return result, torch.cuda.max_memory_allocated() - before - sum(one.nbytes for one in outputs)


def print_card() -> float:
    """Returns its bandwidth."""
    bytes_per_second = bandwidth()
    print(
        f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, Triton {triton.__version__}; "
        f"a copy moves {bytes_per_second / 1e12:.2f} TB/s.\n"
    )
    return bytes_per_second


def _row(work: Work, bytes_per_second: float) -> list[str]:
    inputs = inputs_of(work)
    calls = _calls(work, inputs)
    errors = {name: tensors.error(work, inputs, call()) for name, call in calls.items()}
    times = {name: seconds(call) for name, call in calls.items()}
    ours = times.pop(_OURS)
    fastest = min(times, key=times.get)
    compiled = [time for name, time in times.items() if name.startswith("compiled")]
    extra = with_extra_bytes(calls[_OURS])[1] - work.backward * sum(one.nbytes for one in inputs)
    target = work.target
    if target == _FALLBACK:
        target += f" (is {ours / _without_products(calls[_OURS]):.2f}x)"
    return [
        str(work),
        duration(ours),
        duration(times["PyTorch"]),
        duration(min(compiled)) if compiled else "",
        f"{times[fastest] / ours:.2f}x",
        target,
        f"{tensors.least_work(work, inputs)[1] / bytes_per_second / ours:.0%}",
        f"{errors[_OURS]:.0e}",
        f"{errors[fastest]:.0e}",
        f"{extra / 2**20:.0f}",
    ]


def _warm_up(work: Work) -> None:
    """Fills the compilers' disk caches."""
    calls = _calls(work, inputs_of(work))
    if work.backward and math.prod(work.shapes[0]) * work.shapes[-1][-2] > _LARGEST_SHARED:
        del calls["PyTorch"]
    for call in calls.values():
        call()
    if work.target == _FALLBACK:
        _without_products(calls[_OURS])
    del calls, call
    torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--group", choices=GROUPS, action="append", help="only these groups of rows")
    parser.add_argument("--match", default="", help="only the rows in whose names this regular expression is found")
    options = parser.parse_args()
    groups = {
        name: [work for work in GROUPS[name] if re.search(options.match, str(work))] for name in options.group or GROUPS
    }

    # Compiling takes far longer than timing, so rows are compiled side by side. An error there recurs below.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    with multiprocessing.get_context("spawn").Pool(min(os.cpu_count(), 16)) as pool:
        pool.map_async(_warm_up, [work for works in groups.values() for work in works], chunksize=1).wait()
    bytes_per_second = print_card()
    for name, works in groups.items():
        print(f"### {name}\n")
        print_table(COLUMNS, (_row(work, bytes_per_second) for work in works))


if __name__ == "__main__":
    main()
