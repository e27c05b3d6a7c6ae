import subprocess
import sys

import pytest

from docs import op_table


def test_the_table_is_current():
    written = op_table.PAGE.read_text()
    if op_table.MARKER not in written:
        pytest.skip("the table is for another release of onnx")
    # A fresh process, since other tests register rules of their own.
    command = [sys.executable, "-c", "from docs import op_table; print(op_table.page(), end='')"]
    current = subprocess.check_output(command, cwd=op_table.PAGE.parent.parent, text=True)
    assert written == current, "run `python -m docs.op_table`"
