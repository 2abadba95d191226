"""Plants a fault in a kernel, to show that a check would catch it."""

import importlib
import importlib.util
import inspect


def plant(monkeypatch, folder, module, right, wrong):
    """Until the test ends, the kernels of `module` are those of its source with `right` made `wrong`."""
    from triton.runtime import JITFunction

    real = importlib.import_module(f"burnish.model.kernel.cuda.kernels.{module}")
    source = inspect.getsource(real)
    assert right in source
    path = folder / f"faulty_{module}.py"
    path.write_text(source.replace(right, wrong))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    faulty = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(faulty)
    for name, kernel in vars(faulty).items():
        if isinstance(kernel, JITFunction):
            monkeypatch.setattr(real, name, kernel)
