import struct
from contextlib import suppress

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import masked_crc32c

from monolith_torch.checkpoint import run_folder
from monolith_torch.io import StoragePath
from monolith_torch.training.callbacks import event_log, progress_logger
from tests.training.runs import deepfm, stream, trainer_of
from tests.waiting import wait_until


def steps_shown(run_dir, tag="train/logloss"):
    folder, steps = StoragePath(run_dir) / "tensorboard", []
    for name in folder.entries():
        content = (folder / name).read_bytes() if name.startswith("events.out.tfevents.") else b""
        while content:
            size, size_check = struct.unpack_from("<QI", content)
            record, check = struct.unpack_from(f"<{size}sI", content, 12)
            assert (size_check, check) == (masked_crc32c(content[:8]), masked_crc32c(record))
            event, content = Event.FromString(record), content[size + 16 :]
            steps += [event.step for value in event.summary.value if value.tag == tag]
    return steps


def check_shown_during_the_pass(run_dir, monkeypatch):
    monkeypatch.setattr(progress_logger, "_REPORT_SECONDS", 0)
    monkeypatch.setattr(run_folder, "_REMOTE_REST_SECONDS", 0.1)
    monkeypatch.setattr(event_log, "_FILE_BYTES", 400)
    data, shown = stream(1000), []
    trainer = trainer_of(deepfm(data), run_dir=run_dir)

    def five_steps():
        # WebHDFS replaces a file by removing it first.
        with suppress(FileNotFoundError):
            steps = steps_shown(run_dir)
            return {1, 2, 3, 4, 5} <= set(steps) and steps

    def look(module, _):
        if trainer.metrics["examples"] == 500:
            shown.extend(wait_until(five_steps))

    trainer.model.register_forward_pre_hook(look)
    trainer.fit(data)
    assert shown == [1, 2, 3, 4, 5]
    assert list(dict.fromkeys(steps_shown(run_dir))) == list(range(1, 11))
    assert len(StoragePath(f"{run_dir}/tensorboard").entries()) > 1


def test_a_local_run_shows_its_figures_during_a_pass(tmp_path, monkeypatch):
    check_shown_during_the_pass(tmp_path, monkeypatch)


def test_a_remote_run_shows_its_figures_during_a_pass(remote, monkeypatch):
    check_shown_during_the_pass(remote, monkeypatch)
