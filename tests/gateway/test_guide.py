import os
import re
import subprocess
import sys
from pathlib import Path

from huggingface_hub import snapshot_download
from processes import reserved_address
from servers import program, serve
from vectors import ROOT


def test_the_examples_run(capsys):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/guide.md").read_text(), re.DOTALL)
    examples = "".join(each for each in blocks if "torch" not in each)  # See test_torch.py.
    folder = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"]
    )
    with serve("--checkpoint", folder) as address:
        names = {}
        exec(examples.replace("127.0.0.1:50051", address), names)
        names["client"].close()
    france, italy, city, pet, likelier = capsys.readouterr().out.splitlines()
    assert france == "The capital of France is Paris."
    assert "Rome" in italy
    assert (city, pet) == (" Lisbon.", " a parrot.")
    assert likelier == "The cat sat on the mat."


def test_the_readmes_story_survives_a_restart(tmp_path):
    [script] = re.findall(r"```bash\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    with reserved_address() as address:
        flags = f"--device cpu --listen {address} --metrics-listen 127.0.0.1:0"
        script = script.replace("127.0.0.1:50051", address)
        script = script.replace("build/bin/rondo-server", f"'{program('rondo-server')}' {flags}")
        printed = subprocess.check_output(
            ["bash", "-c", script], cwd=tmp_path, env={**os.environ, "PATH": path}, text=True
        )
    assert printed == "The same story.\n"
    assert len((tmp_path / "restarted.txt").read_text().split()) > 20
