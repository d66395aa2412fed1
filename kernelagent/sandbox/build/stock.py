"""The fall-back: torch's own `load_inline`, stopped short of importing what it built."""

from pathlib import Path
from unittest import mock

from torch.utils import cpp_extension

from kernelagent.sandbox.build import diagnostics, flags
from kernelagent.sandbox.build.job import LIBRARY, Job
from kernelagent.sandbox.build.request import BuildFailure


def build(job: Job) -> BuildFailure | None:
    request, folder = job.request, Path("stock").absolute()
    folder.mkdir()
    cuda_home = job.toolchain.cuda_home and str(job.toolchain.cuda_home)
    try:
        with mock.patch.multiple(cpp_extension, CUDA_HOME=cuda_home, _import_module_from_library=mock.DEFAULT):
            cpp_extension.load_inline(
                request.name,
                [request.cpp_source],
                None if request.cuda_source is None else [request.cuda_source],
                functions=request.functions,
                extra_cflags=list(request.extra_cflags),
                extra_cuda_cflags=["-lineinfo", *flags.pin_native(request.extra_cuda_cflags, job.capability)],
                extra_ldflags=list(request.extra_ldflags),
                extra_include_paths=list(request.extra_include_paths),
                build_directory=str(folder),
                with_cuda=request.with_cuda,
                is_python_module=request.is_python_module,
                with_pytorch_error_handling=request.with_pytorch_error_handling,
                no_implicit_headers=request.no_implicit_headers,
            )
        (folder / f"{request.name}.so").rename(LIBRARY)
    except (RuntimeError, ValueError, FileNotFoundError) as error:
        return diagnostics.explain(request, str(error))
    return None
