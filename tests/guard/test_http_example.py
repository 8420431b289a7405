"""The guide's FastAPI example, served by uvicorn on the loopback interface."""

import re
import runpy
import shutil
import socket
import threading
from pathlib import Path

import httpx
import pytest
import uvicorn
from support import ROOT, make_smooth_images, save_images


@pytest.fixture
def client(guard_directory):
    """Start the example on a free port, and return a client for it."""
    guide = (ROOT / "docs" / "guards.md").read_text("utf-8")
    Path("server.py").write_text(re.search(r"(# server\.py\n.*?)```", guide, re.DOTALL)[1], "utf-8")
    shutil.copytree(guard_directory, "guard")
    server = uvicorn.Server(uvicorn.Config(runpy.run_path("server.py")["app"], log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        headers = {"Content-Type": "application/octet-stream"}
        with httpx.Client(base_url=url, headers=headers, timeout=60, trust_env=False) as client:
            yield client
        server.should_exit = True
        thread.join()


def test_example_scores_an_upload_and_rejects_other_content(client, fitted_guard, tmp_path):
    images = make_smooth_images(1, seed=2)
    (file,) = save_images(tmp_path, images)
    label, score, flagged = fitted_guard.predict(images)
    assert client.post("/predict", content=file.read_bytes()).json() == {
        "class": fitted_guard.classes[label.item()],
        "score": pytest.approx(score.item(), abs=1e-3),
        "flagged": flagged.item(),
    }
    response = client.post("/predict", content=b"uploads/000.jpg")
    assert response.status_code == 400 and "cannot read the image" in response.json()["detail"]
