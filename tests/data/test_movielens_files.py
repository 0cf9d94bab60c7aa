import http.server
import io
import threading
import zipfile

import numpy as np
import pytest

from monolith_torch import data
from monolith_torch.errors import InputError
from tests.data.examples import examples, values
from tests.features.test_ids import id_of

LAYOUTS = {
    "ml-100k": {
        "u.data": "1\t10\t4\t900000000\n2\t20\t3\t800000000\n",
        "u.item": "".join(f'{movie}|"Café" (1995)||||{"0|" * 17}1|{movie // 20}\n' for movie in (10, 20)),
        "u.user": "1|24|M|writer|85711\n2|53|F|other|94043\n",
    },
    "ml-1m": {
        "ratings.dat": "1::10::4::900000000\n2::20::3::800000000\n",
        "movies.dat": '10::"Café: A Story (1995)::Drama\n20::B, The (1995)::Drama|War\n',
        "users.dat": "1::M::24::10::85711\n2::F::53::16::94043\n",
    },
    "ml-25m": {
        "ratings.csv": "userId,movieId,rating,timestamp\n1,10,3.5,900000000\n2,20,3.0,800000000\n",
        "movies.csv": 'movieId,title,genres\n10,A,Drama\n20,"B, The",Drama|War\n',
    },
}


def archive(name):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as zipped:
        for member, text in LAYOUTS[name].items():
            zipped.writestr(f"{name}/{member}", text.encode("latin-1"))
    return buffer.getvalue()


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_as_a_zip_a_folder_or_the_file(tmp_path, name):
    (tmp_path / "data.zip").write_bytes(archive(name))
    zipfile.ZipFile(io.BytesIO(archive(name))).extractall(tmp_path)
    for path in (tmp_path / "data.zip", tmp_path / name, tmp_path / name / next(iter(LAYOUTS[name]))):
        table = examples(data.movielens(path, side_features=True)).to_pydict()
        assert (table["user_id"], table["movie_id"]) == ([[1], [2]], [[10], [20]])
        assert (table["liked"], table["timestamp"]) == ([1, 0], [9e8, 8e8])
        drama, war = (17, 18) if name == "ml-100k" else (id_of("Drama"), id_of("War"))
        assert table["genres"] == [[drama], [drama, war]]
        if name != "ml-25m":
            assert (table["gender"], table["age"]) == ([[id_of("M")], [id_of("F")]], [[24], [53]])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("ratings.dat", "1::2::4::5\n1::2::::5\n", "row 2, column 'rating'"),
        ("ratings.dat", "1::2::4::5\n1::2", "line 2: expected 4 fields, found 2"),
        ("ratings.csv", "userId,movieId,timestamp\n1,2,3\n", "no column 'rating'"),
        ("ratings.csv", "", "is empty"),
        ("ml-1m.zip", "<html>", "cannot be read"),
    ],
)
def test_bad_files_are_named(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        data.movielens(tmp_path / name)


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A list of the bodies that the server is yet to send. Each claims the whole archive's length."""
    bodies = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path == "/ml-1m.zip" else 404)
            self.send_header("Content-Length", str(len(archive("ml-1m"))))
            self.end_headers()
            self.wfile.write(bodies.pop(0))

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("MONOLITH_MOVIELENS_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.chdir(tmp_path)
        yield bodies
        server.shutdown()


def test_only_a_whole_download_is_cached(tmp_path, mirror):
    whole = archive("ml-1m")
    for broken in (whole[:-40], whole.replace(b"900000000", b"900000001")):
        mirror.append(broken)
        with pytest.raises(InputError, match="could not download"):
            data.movielens("ml-1m")
        assert list(tmp_path.glob("cache/*/*")) == []
    mirror.extend([whole, b"never asked for"])
    assert len(data.movielens("ml-1m")) == len(data.movielens("ml-1m")) == 2
    assert mirror == [b"never asked for"]


@pytest.mark.parametrize(
    ("name", "rows", "users", "movies", "liked"),
    [("ml-1m.zip", 1_000_209, 6_040, 3_706, 575_281), ("ml-latest-small.zip", 100_836, 610, 9_724, 61_716)],
)
def test_the_real_releases(real_data, name, rows, users, movies, liked):
    history, stream = data.movielens(real_data / name).split_by_time(5 / 7)
    first, rest = examples(history), examples(stream)
    assert len(first) + len(rest) == rows
    for feature, count in (("user_id", users), ("movie_id", movies)):
        assert len({*values(first, feature), *values(rest, feature)}) == count
    assert first["liked"].to_numpy().sum() + rest["liked"].to_numpy().sum() == liked
    assert (np.diff(np.concatenate([first["timestamp"], rest["timestamp"]])) >= 0).all()


def test_the_rating_as_a_label_and_chosen_side_features(tmp_path):
    (path := tmp_path / "data.zip").write_bytes(archive("ml-1m"))
    rated = data.movielens(path, labels=["rating", "liked"], side_features=["zip", "age"])
    assert [label.kind for label in rated.features.label_specs] == ["regression", "binary"]
    assert rated.features.id_names == ("user_id", "movie_id", "zip", "age")
    table = examples(rated).to_pydict()
    assert (table["rating"], table["zip"]) == ([4, 3], [[85711], [94043]])
    assert examples(data.movielens(path, drop_ratings=[3]))["liked"].to_pylist() == [1]
    with pytest.raises(InputError, match=r"any of .*'zip'"):
        data.movielens(path, side_features=["height"])
