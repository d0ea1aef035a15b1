"""lm-eval's own command line, with `--model fp8spec` registered. lm-eval has no entry points for plug-ins."""

from lm_eval.__main__ import cli_evaluate

import fp8spec.eval.harness  # noqa: F401

cli_evaluate()
