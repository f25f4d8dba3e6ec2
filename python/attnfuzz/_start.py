"""The native program runs this file to start a worker. It imports the package from its own folder, so that
both belong to one release, and it sets the import path as `python -c` would."""

import importlib.util
import os
import sys

if __name__ == "__main__":
    if not getattr(sys.flags, "safe_path", False):
        del sys.path[0]
    # In a checkout, ./run names a folder with the dependencies that this interpreter lacks.
    sys.path += filter(None, [os.environ.get("ATTNFUZZ_PYTHON_EXTRAS")])
    folder = os.path.dirname(os.path.abspath(__file__))
    spec = importlib.util.spec_from_file_location("attnfuzz", os.path.join(folder, "__init__.py"))
    assert spec is not None and spec.loader is not None
    sys.modules["attnfuzz"] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)

    from attnfuzz._worker.main import main

    sys.path.insert(0, os.getcwd())
    main(sys.argv[1:])
