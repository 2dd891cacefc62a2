import importlib.util
import json

import pytest
import tensorflow_datasets as tfds
from array_record.python.array_record_module import ArrayRecordWriter
from tensorboard.summary.writer.record_writer import RecordWriter

from jaxllama.common.errors import UserError
from tests import support
from tests.data.corpora import texts_of

tfds.core.utils.gcs_utils._is_gcs_disabled = True
TEXTS = support.documents(30)


def write_dataset(data_dir, file_format, splits):
    """As C4 is stored. The records are framed by TensorBoard's and ArrayRecord's own writers."""
    folder = data_dir / "web" / "en" / "1.0.0"
    folder.mkdir(parents=True)
    features = tfds.features.FeaturesDict({"text": tfds.features.Text(), "url": tfds.features.Text()})
    features.save_config(str(folder))
    for split, shards in splits.items():
        for index, texts in enumerate(shards):
            path = folder / f"web-{split}.{file_format}-{index:05}-of-{len(shards):05}"
            writer = (
                RecordWriter(path.open("wb"))
                if file_format == "tfrecord"
                else ArrayRecordWriter(str(path), "group_size:1")
            )
            for value in texts:
                writer.write(features.serialize_example({"text": value, "url": "somewhere"}))
            writer.close()
    described = [
        {"name": name, "shardLengths": [str(len(texts)) for texts in shards]} for name, shards in splits.items()
    ]
    info = {"name": "web", "configName": "en", "version": "1.0.0", "fileFormat": file_format, "splits": described}
    (folder / "dataset_info.json").write_text(json.dumps(info))
    return folder


@pytest.fixture(params=["tfrecord", "array_record"])
def folder(request, tmp_path):
    return write_dataset(tmp_path, request.param, {"train": [TEXTS[:12], TEXTS[12:20]], "validation": [TEXTS[20:]]})


def test_splits_and_slices_are_read_without_tensorflow(folder, cache, tmp_path, monkeypatch):
    assert importlib.util.find_spec("tensorflow") is None
    assert texts_of(cache, f"tfds:{folder}") == TEXTS[:20]
    assert texts_of(cache, f"tfds:{folder}@train[50%:75%]") == TEXTS[10:15]
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    assert texts_of(cache, "tfds:web/en@validation") == TEXTS[20:]


def test_splits_in_folders_of_their_own_may_have_the_same_file_names(cache, tmp_path):
    folder = write_dataset(tmp_path, "tfrecord", {"train": [TEXTS[:10]], "validation": [TEXTS[10:20]]})
    info = json.loads((folder / "dataset_info.json").read_text())
    for split in info["splits"]:
        split["filepathTemplate"] = "{SPLIT}/{DATASET}.{FILEFORMAT}-{SHARD_X_OF_Y}"
        (own := folder / split["name"]).mkdir()
        next(folder.glob(f"web-{own.name}.*")).rename(own / "web.tfrecord-00000-of-00001")
    (folder / "dataset_info.json").write_text(json.dumps(info))
    assert texts_of(cache, f"tfds:{folder}@train") == TEXTS[:10]
    assert texts_of(cache, f"tfds:{folder}@validation") == TEXTS[10:20]


def test_mistakes_are_explained(folder, cache):
    for source, changes, message in [
        (f"tfds:{folder}@test", {}, "has no split 'test'; .* train, validation"),
        (
            f"tfds:{folder}",
            {"text_field": "body"},
            "record 1: there is no field 'body'; the fields present are 'text', 'url'",
        ),
        (f"tfds:{folder}/nothing", {}, "is not a prepared dataset"),
        (folder, {}, f"write tfds:{folder}"),
    ]:
        with pytest.raises(UserError, match=message):
            texts_of(cache, source, **changes)


@pytest.mark.parametrize("damage", ["changed", "cut", "miscounted"])
def test_damage_is_noticed(folder, cache, damage):
    path = next(folder.glob("web-validation*"))
    content = bytearray(path.read_bytes())
    if damage == "miscounted":
        (folder / "dataset_info.json").write_text((folder / "dataset_info.json").read_text().replace('"10"', '"11"'))
    elif damage == "changed":
        content[200] ^= 1
    path.write_bytes(content[:300] if damage == "cut" else content)
    with pytest.raises(UserError, match=f"{path.name}.*(damaged|fewer records)"):
        texts_of(cache, f"tfds:{folder}@validation")
