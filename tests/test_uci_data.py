import functools
import hashlib
import http.server
import os
import threading
from pathlib import Path

import numpy as np
import pooch
import pytest
import uci_data

FOLDER = os.environ.get("PYRO_MCD_UCI")


def test_a_download_is_checked_like_a_local_file(tmp_path, monkeypatch):
    path = tmp_path / "served" / "toy" / "data" / "data.txt"
    path.parent.mkdir(parents=True)
    path.write_text("1 2 3\n4 5 6\n")
    toy = uci_data.DataSet("toy", hashlib.sha256(path.read_bytes()).hexdigest(), columns=2)
    monkeypatch.setitem(uci_data.SETS, "toy", toy)
    monkeypatch.setattr(pooch, "os_cache", lambda _: tmp_path / "cache")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        table = uci_data.load("toy", None, f"http://127.0.0.1:{server.server_port}")
    assert table.tolist() == [[1, 2], [4, 5]]
    path.write_text("1 2 3\n4 5 7\n")
    with pytest.raises(ValueError, match="checksum"):
        uci_data.load("toy", tmp_path / "served")


@pytest.mark.skipif(not FOLDER, reason="set PYRO_MCD_UCI to a folder with the UCI sets")
@pytest.mark.parametrize("name", uci_data.SETS)
def test_the_first_split_is_the_published_one(name):
    _, test = uci_data.split(len(uci_data.load(name, Path(FOLDER))), 0)
    published = Path(FOLDER, uci_data.SETS[name].folder, "data", "index_test_0.txt")
    np.testing.assert_array_equal(test, np.loadtxt(published))
