import importlib
import runpy
import sys

_, trainer, *sys.argv = sys.argv
importlib.import_module(f"{__package__}.{trainer}").install()
if sys.argv[0] == "-m":
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__")
else:
    runpy.run_path(sys.argv[0], run_name="__main__")
