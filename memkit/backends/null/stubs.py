"""Writes C for the CUDA functions that csrc/ does not define by hand.

Names come from the installed headers, so they match the installed release. A function that no rule
vouches for fails and is reported by name: success with unwritten outputs would be a wrong figure.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

_DECLARATION = re.compile(
    r"\b(?:CUDARTAPI|CUDAAPI|CUBLASWINAPI|CUSOLVERAPI|CUFFTAPI|CUSPARSEAPI|CUDNNWINAPI)"
    r"\s+(cu\w+)\s*\(([^;{]*)\)"
)
_RENAME = re.compile(r"#\s*define\s+(cu\w+)\s+(?:\w+\()?(cu\w+_v\d)\b")
_COMMENT = re.compile(r"/\*.*?\*/|//[^\n]*", re.DOTALL)
_SIZE_OUTPUT = r"(?i)\*\s*(lwork\w*|workspaceInBytes\w*|workSize|sizeInBytes|p?BufferSize\w*)$"
_SIZE_QUERY = (
    r"_bufferSize(Ext)?$|^cufft\w*MakePlan"
    r"|^cudnn(GetBatchNorm\w+|GetCTCLossWorkspace|DropoutGetStates)Size"
)

# Body by name; the first match decides. None leaves the function to the real library.
_RULES: tuple[tuple[str, str | None], ...] = (
    # With these three, NVIDIA's own libraries take this for a driver and crash inside it.
    (r"cuInit|cuGetProcAddress|cuGetExportTable", None),
    (r"cu(blas|blasLt|solver|fft)Get(Version|CudartVersion|Property|Status\w+)", None),
    (r"cudaCreateChannelDesc|cusparseGet(Error\w+|Property)", None),
    (r"cudnn(Create|Destroy|Set|Get)(RNN|CTCLoss|SpatialTransformer(Nd)?)Descriptor\w*", None),
    (r"cudnn(Create|Destroy)DropoutDescriptor", None),
    (
        r"cuda(Stream|Event)Create\w*|cudaGraphInstantiate\w*|cudaLibrary(Load\w+|GetKernel)"
        r"|cu(Stream|Event)Create\w*|cuModule(Load\w*|GetFunction)"
        # cuDNN passes over an engine whose kernels it cannot load.
        r"|cuLibrary(LoadData|GetKernel)|cuKernelGetFunction"
        r"|cublas(Lt)?Create|cublasLt(MatmulDesc|MatmulPreference|MatrixLayout)Create"
        r"|cusolverDnCreate\w*|cudnnCreate"
        r"|cusparseCreate((Const)?Dn(Mat|Vec)|MatDescr|\w+Info)?|cusparse\w+_createDescr",
        "null_new_handle(first)",
    ),
    # Before the kernels, since cublasSetStream looks like one, and takes no place in the queue.
    (
        r"cu(da)?(Device|Ctx|Stream|Event)Synchronize|cu(da)?Stream(Query|WaitEvent|Destroy)"
        r"|cu(da)?Event(Record\w*|Destroy)|cu(da)?(Func|Kernel)Set\w+|cuCtxSet(Current|Limit)"
        r"|cudaGraph(Exec)?Destroy|cudaGraphUpload|cudaThreadExchangeStreamCaptureMode"
        r"|cudaMem(PrefetchAsync|Advise)|cudaMemcpyToSymbol\w*|cuMem(Map|Unmap|SetAccess)"
        r"|cuModuleUnload|cu(da)?LibraryUnload|cuTensorMapEncode\w+|cuLogs(Unr|R)egisterCallback"
        r"|cu(blas|solver|fft)\w*(Set(?!Vector|Matrix)|Destroy)\w*"
        r"|cusparse(\w*Set\w+|Destroy\w*|\w+_destroyDescr)"
        r"|cudnn(Destroy|SetStream|(Set|Restore)DropoutDescriptor)",
        "0",
    ),
    (
        r"cudaLaunch(Cooperative)?Kernel(ExC)?|cuLaunch(Cooperative)?Kernel(Ex)?|cudaGraphLaunch"
        r"|cublas(I[sdcz]|[SDCZH][a-z]|Gemm|Dot|Nrm2|Axpy|Scal|LtMatmul$)\w*"
        r"|cusolverDn([SDCZ][a-z]|X)\w+|cufft(Xt)?Exec\w*|cudnnBatchNormalization\w+"
        r"|cudnn(RNN(Forward|Backward(Data|Weights))|CTCLoss|SpatialTf\w+)"
        r"|cusparse(SpM[MV]|SDDMM|SpGEMM_copy|\w+_(preprocess|analysis|solve))"
        r"|cusparse([SDCZ](bsrm[mv]|csrgeam2)|X(coo2csr|csr2coo|coosortBy\w+|cs[rc]sort))"
        r"|cusparseCreateIdentityPermutation",
        "null_launch()",
    ),
    # These would hand the stand-in handle to the real cuDNN. 3000 is its "not supported".
    (
        r"cudnn(\w*(RNN|Dropout|CTC|SpatialTf)\w*|(Find|Get)?Convolution\w+|Pooling\w+)"
        r"|cudnnBackend\w+",
        "refuse(__func__, 3000)",
    ),
    (r"cudnn\w+", None),  # descriptors and versions, which need no GPU
    (r"cuda\w+", "null_fail(refuse(__func__, 801))"),  # 801: not supported
    (r"cu[A-Z]\w+", "refuse(__func__, 801)"),
    (r"\w+", "refuse(__func__, 1)"),
)

_PREAMBLE = """\
#include "null.h"
/* Weak, so that a definition in csrc/ wins. */
#define STUB __attribute__((weak)) int
static int refuse(const char *call, int error) { return null_note(NOTE_UNKNOWN_CALL, call), error; }
"""


def generate_stubs(headers: Iterable[Path]) -> str:
    text = _COMMENT.sub(" ", "\n".join(h.read_text(errors="replace") for h in headers))
    functions = dict(_DECLARATION.findall(text))
    functions |= {new: functions[old] for old, new in _RENAME.findall(text) if old in functions}
    stubs = (_stub(name, parameters) for name, parameters in sorted(functions.items()))
    return _PREAMBLE + "".join(stubs)


def _stub(name: str, parameters: str) -> str:
    if re.search(_SIZE_QUERY, name):
        entries = " + ".join(_sparse_entries(parameters)) or "0"
        ending = f"return null_workspace(__func__, 0, SPARSE_ENTRY_BYTES * ({entries})), 0;"
        return _zeroing(name, parameters, _SIZE_OUTPUT, ending)
    if re.fullmatch(r"cublas.(geqrf|getrs|gels)Batched", name):  # these report on the host
        return _zeroing(name, parameters, r"\*\s*info$", "return null_launch();")
    plain = re.sub(r"(_v\d)?(_pt[sd][sz])?$", "", name)
    body = next(body for pattern, body in _RULES if re.fullmatch(pattern, plain))
    return f"STUB {name}(void *first) {{ return {body}; }}\n" if body else ""


def _sparse_entries(parameters: str) -> Iterator[str]:
    """C for the number of stored elements of each sparse operand, in the names of `_zeroing`."""
    for index, parameter in enumerate(map(str.strip, parameters.split(","))):
        if "SpMatDescr_t" in parameter:
            yield f"null_sparse_entries(a{index})"
        elif re.fullmatch(r"int\s+nnz\w*", parameter):
            yield f"(size_t)(int)(intptr_t)a{index}"


def _zeroing(name: str, parameters: str, outputs: str, ending: str) -> str:
    """A function that writes 0 to each parameter that matches `outputs`."""
    declared, statements = [], []
    for index, parameter in enumerate(map(str.strip, parameters.split(","))):
        # Floats travel in other registers than integers and pointers; nothing else matters here.
        by_value_float = re.fullmatch(r"(?:const\s+)?(float|double)\s+\w+", parameter)
        declared.append(f"{by_value_float[1] if by_value_float else 'void *'} a{index}")
        if re.search(outputs, parameter):
            width = "size_t" if re.search(r"size_t|int64_t", parameter) else "int"
            statements.append(f"*({width} *)a{index} = 0;")
    return f"STUB {name}({', '.join(declared)}) {{ {' '.join([*statements, ending])} }}\n"
