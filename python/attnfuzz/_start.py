"""What the native program runs for a worker. It takes the package from beside itself, so that both are of one
release, and leaves the import path as `python -c` would have it."""

import importlib.util
import os
import sys

if __name__ == "__main__":
    if not getattr(sys.flags, "safe_path", False):
        del sys.path[0]
    # From a checkout, ./run supplies what the package needs and this interpreter lacks.
    sys.path += filter(None, [os.environ.get("ATTNFUZZ_PYTHON_EXTRAS")])
    folder = os.path.dirname(os.path.abspath(__file__))
    spec = importlib.util.spec_from_file_location("attnfuzz", os.path.join(folder, "__init__.py"))
    assert spec is not None and spec.loader is not None
    sys.modules["attnfuzz"] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)

    from attnfuzz._worker import main

    sys.path.insert(0, os.getcwd())
    main(sys.argv[1:])
