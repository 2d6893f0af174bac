import re

from servers import serve
from vectors import ROOT


def test_the_examples_run(capsys):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/triton.md").read_text(), re.DOTALL)
    with serve() as address:
        exec("".join(blocks).replace("127.0.0.1:50051", address), {})
    assert capsys.readouterr().out == "(1, 4, 64)\n"
