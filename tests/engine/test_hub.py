"""Models on the Hub cost no request that stock SGLang would not make. The Hub is our own here."""

import contextlib
import http.server
import json
import threading
from collections import Counter
from pathlib import Path

from sglang_accel_plugins.host import dry_run
from tests.support.schemes import INT4_CHECKPOINTS

MODELOPT_FILE = "hf_quant_config.json"


@contextlib.contextmanager
def hub(models):
    """Yields its address, and each model's count of requests for ModelOpt's file."""
    asked = Counter()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            _, _, model, *_, name = self.path.split("/")
            asked[model] += name == MODELOPT_FILE
            content = models.get(model, {}).get(name, 404)
            body = b"" if isinstance(content, int) else json.dumps(content).encode()
            self.send_response(200 if body else content)
            headers = {"ETag": f'"{hash(body):x}"', "X-Repo-Commit": "0" * 40}
            headers |= {"X-Error-Code": "EntryNotFound"} if content == 404 else {}
            for key, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(key, value)
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


def test_requests_for_modelopts_file(old_host, llama, tmp_path):
    plain = json.loads(Path(llama, "config.json").read_text())
    fp8 = plain | {"quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic"}}
    torchao = json.loads((INT4_CHECKPOINTS / "plain" / "config.json").read_text())
    models = {
        "fp8": {"config.json": fp8, MODELOPT_FILE: 503},
        "torchao": {"config.json": torchao, MODELOPT_FILE: 401},
        "plain": {"config.json": plain},
        "stock": {"config.json": plain},
        "modelopt": {"config.json": plain, MODELOPT_FILE: {"quantization": {"quant_algo": "FP8"}}},
    }
    steps = {name: ["--model-path", f"maker/{name}", *dry_run.FLAGS] for name in models}
    steps["stock"] += ["--no-plugin", "modelopt-fp8,torchao"]
    with hub(models) as (address, asked):
        variables = {"HF_ENDPOINT": address, "HF_HUB_OFFLINE": "0", "HF_HUB_CACHE": str(tmp_path)}
        variables["NO_PROXY"] = variables["no_proxy"] = "127.0.0.1"
        flags = ({"flags": own} for own in steps.values())
        results, _ = old_host.script(*flags, variables=variables, warm=False)
    found = [(result["settings"]["checkpoint"] or {}).get("method") for result in results]
    assert found == [None, "torchao", None, None, "modelopt"]
    assert (asked["fp8"], asked["torchao"], asked["plain"]) == (0, 0, asked["stock"])
