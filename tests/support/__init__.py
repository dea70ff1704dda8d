"""What several test files share."""

from hwexport.tools.libraries import load_cxx_runtime

load_cxx_runtime()  # for the modules that run as scripts: it must come before NumPy
