"""The DICOM node, against peers on loopback."""

import errno
import json
import logging
import os
import shutil
import socket
import ssl
import struct
import subprocess
import sys
import threading
import time
from contextlib import closing
from dataclasses import asdict

import numpy as np
import pydicom
import pytest
from dicom_builders import BIRTH_DATE, NAME, describe, edit
from nodes import (
    ABORT,
    LOOPBACK,
    PATIENCE_SECONDS,
    Workstation,
    associate,
    description,
    is_idle,
    node,
    outlines,
    referenced,
    scan,
    send,
    slices,
    stored,
    until,
)
from runs import contents, raising, watching

import autoseg
from autoseg.core.geometry import Orientation
from autoseg.inference.model_folder import Segmenter
from autoseg.io.dicom.structures import read_structure_set
from autoseg.io.header import NO_ORIENTATION
from autoseg.runtime import ownership
from autoseg.runtime.tables import read_csv
from autoseg.serve import contourer, listener, outbox, spool


@pytest.fixture
def workstation(monkeypatch):
    monkeypatch.setattr(outbox, "LONGEST_RETRY_SECONDS", 0.1)
    monkeypatch.setattr(listener, "IDLE_SECONDS", PATIENCE_SECONDS)
    with closing(Workstation()) as station:
        yield station


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(autouse=True)
def log(caplog, monkeypatch):
    monkeypatch.setattr("autoseg.serve.log.REPEAT_SECONDS", 1e-3)
    caplog.set_level(logging.DEBUG)
    return caplog


def flags(folder):
    return [row["flags"] for row in read_csv(folder / "cases.csv")]


def test_a_study_gives_the_contour_that_predict_gives(unbroken, tmp_path, out, workstation, log):
    images = scan().write(tmp_path / "in")
    others = [*slices(scan(modality="MR")), *slices(scan(tags={"ImageType": "LOCALIZER"}), slice(2))]
    others += [*slices(scan(), slice(1)), pydicom.dcmread(images.rtstruct(tmp_path / "rs", GTV=np.s_[2:4, 2:4, 2:4]))]
    with node(unbroken, out, send_to=workstation.address) as running:
        assert set(send(running.port, [*others, *slices(images)])) == {0}
        assert len(stored(out)) == len(others) + 12
        until(lambda: workstation.received and is_idle(out))
    (expected,), (sent,) = autoseg.predict(unbroken, tmp_path / "in", tmp_path / "direct"), workstation.received
    assert outlines(sent) == outlines(pydicom.dcmread(expected.path)) != []
    assert referenced(sent) == (images.uid, 12) and sent.PatientName == NAME
    assert pydicom.dcmread(out / expected.path.name).SOPInstanceUID == sent.SOPInstanceUID
    assert flags(out) == ["; ".join(expected.flags)] and log.text.count("not contoured") == 4
    texts = [log.text, (out / "cases.csv").read_text(), *(str(path.relative_to(out)) for path in out.rglob("*"))]
    private = (*NAME.split("^"), BIRTH_DATE, "MRN-", images.uid, images.instance(0), images.shared["StudyInstanceUID"])
    assert [word for word in private for text in texts if word in text] == []


def test_late_slices_give_a_contour_that_says_what_it_replaces(unbroken, out, workstation, log):
    images = scan()
    with node(unbroken, out, send_to=workstation.address) as running:
        association = associate(running.port)
        for image in slices(images, slice(8)):
            association.send_c_store(image)
        send(running.port, slices(other := scan(1)))
        assert referenced(workstation.get()) == (other.uid, 12), "a series waits for its association's end"
        association.release()
        first = workstation.get(2)
        until(lambda: is_idle(out))
        corrected = next(path for path in out.glob("*.dcm") if referenced(pydicom.dcmread(path))[1] == 8)
        edit(corrected, ApprovalStatus="APPROVED")
        send(running.port, slices(images, slice(8, None)))
        second = workstation.get(3)
        send(running.port, slices(images))
        until(lambda: "up to date" in log.text and is_idle(out))
    assert [referenced(each)[1] for each in workstation.received] == [12, 8, 12]
    assert second.PredecessorStructureSetSequence[0].ReferencedSOPInstanceUID == first.SOPInstanceUID
    assert second.SeriesDescription.endswith("2 replaces 1") and second.StructureSetLabel.endswith("autoseg 2")
    assert "PredecessorStructureSetSequence" not in first and read_structure_set(corrected).by_autoseg
    assert pydicom.dcmread(corrected).SOPInstanceUID == second.SOPInstanceUID
    assert pydicom.dcmread(out / "kept" / "1" / corrected.name).ApprovalStatus == "APPROVED"


def test_a_broken_transfer_is_flagged_where_a_planner_looks(unbroken, out, workstation):
    images = scan()
    with node(unbroken, out, send_to=workstation.address) as running:
        association = associate(running.port)
        for image in slices(images, slice(10)):
            association.send_c_store(image)
        association.abort()
        partial = workstation.get()
        send(running.port, slices(images))
        assert contourer.CUT_SHORT not in description(workstation.get(2))
    for text in (description(partial), partial.StructureSetDescription):
        assert text.startswith(f"CHECK: {contourer.CUT_SHORT}")
    assert all(partial.get(key).startswith("CHECK") for key in ("StructureSetLabel", "SeriesDescription"))


def test_a_sender_that_idles_is_released_and_has_finished(unbroken, out, workstation):
    with node(unbroken, out, send_to=workstation.address) as running:
        images, association = slices(scan()), associate(running.port)
        for image in images:
            association.send_c_store(image)
        (own,) = (each for each in threading.enumerate() if getattr(each, "is_acceptor", False))
        assert own.network_timeout == listener.IDLE_SECONDS
        own.network_timeout = 0.01
        assert contourer.CUT_SHORT not in description(workstation.get())
        until(lambda: association.is_released)


@pytest.fixture(scope="module")
def two_channels(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("two_channels")
    for seed in range(2):
        folder = tmp_path / "data" / str(seed)
        scan(seed).write(folder).rtstruct(folder / "rs", GTV=np.s_[3:8, 9:15, 9:15])
        scan(seed, modality="PT").write(folder)
    describe(tmp_path / "data", channel_names={"0": "CT", "1": "PET"}, labels={"GTV": 1})
    autoseg.plan(tmp_path / "data", model := tmp_path / "experiment", steps=1, folds=2)
    autoseg.train(model, folds=[0], device="cpu", report=False)
    return model / "model"


def test_it_waits_for_every_channel_through_a_restart(two_channels, out, workstation):
    model, first, second = two_channels, scan(5), scan(6)
    with node(model, out, send_to=workstation.address) as running:
        send(running.port, [*slices(first), *slices(scan(6, modality="PT"))])
        until(lambda: is_idle(out))
    assert [text.split(":")[0] for text in flags(out)] == ["waiting"] and not any(out.glob("*.dcm"))
    with node(model, out, send_to=workstation.address) as running:
        send(running.port, [*slices(scan(5, modality="PT")), *slices(second)])
        until(lambda: workstation.get(2) and is_idle(out))
    assert sorted(referenced(each)[0] for each in workstation.received) == sorted([first.uid, second.uid])
    assert not any(text.startswith("waiting") for text in flags(out))


def test_an_optional_channel_that_comes_late_replaces_the_contour(two_channels, tmp_path, out, workstation):
    model = shutil.copytree(two_channels, tmp_path / "model")
    card = json.loads((model / "model.json").read_text())
    card["plan"]["optional_channels"] = [0]
    (model / "model.json").write_text(json.dumps(card))
    with node(model, out, send_to=workstation.address) as running:
        send(running.port, slices(pet := scan(modality="PT")))
        assert referenced(first := workstation.get())[0] == pet.uid
        send(running.port, slices(ct := scan()))
        assert referenced(second := workstation.get(2))[0] == ct.uid
    assert second.PredecessorStructureSetSequence[0].ReferencedSOPInstanceUID == first.SOPInstanceUID


def test_a_destination_that_is_down_holds_up_no_other_and_loses_nothing(unbroken, out, workstation, log):
    with socket.socket() as closed, closing(Workstation()) as mended:
        closed.bind((LOOPBACK, 0))
        wrong, workstation.status = f"PACS@{LOOPBACK}:{closed.getsockname()[1]}", 0xA700
        with node(unbroken, out, send_to=[wrong, workstation.address]) as running:
            send(running.port, slices(scan()))
            until(lambda: workstation.refused and f"wait for {wrong}" in log.text)
            workstation.status = 0
            until(lambda: "sent to" in log.text)
        next(out.glob("*.dcm")).unlink()
        with node(unbroken, out, send_to=[mended.address, workstation.address]):
            until(lambda: is_idle(out))
    assert mended.received == workstation.received and len(mended.received) == 1


def test_a_destination_that_breaks_off_gets_every_contour_later(unbroken, out, workstation, log):
    workstation.status = ABORT
    with node(unbroken, out, send_to=workstation.address) as running:
        send(running.port, [*slices(scan()), *slices(scan(1))])
        until(lambda: "broke the connection off" in log.text)
        workstation.status = 0
        until(lambda: is_idle(out))
    assert len({each.SOPInstanceUID for each in workstation.received}) == 2


@pytest.mark.parametrize(
    ("owner", "name"), [(ownership, "commit"), (outbox.Outbox, "release"), (spool.Spool, "finish")]
)
def test_a_full_disk_at_any_step_gives_one_contour(unbroken, out, workstation, monkeypatch, owner, name):
    monkeypatch.setattr("autoseg.serve.node.RETRY_SECONDS", 0)
    with (
        watching(owner, name, 1, raising(OSError(errno.ENOSPC, "No space left on device"))) as calls,
        node(unbroken, out, send_to=workstation.address) as running,
    ):
        send(running.port, slices(scan()))
        until(lambda: len(calls) > 1 and is_idle(out))
    (sent,), (kept,) = workstation.received, out.glob("*.dcm")
    assert pydicom.dcmread(kept).SOPInstanceUID == sent.SOPInstanceUID and sent.InstanceNumber == 1
    assert len(flags(out)) == 1 and not any((out / ".outbox").iterdir())


def test_an_image_that_is_not_stored_is_not_acknowledged(unbroken, out, workstation):
    images = slices(scan())
    with node(unbroken, out, send_to=workstation.address) as running:
        with watching(spool, "write_durably", 12, raising(OSError(errno.ENOSPC, "No space left on device"))):
            assert send(running.port, images) == [0] * 11 + [0xA700]
        assert contourer.CUT_SHORT in description(workstation.get())
        with pytest.MonkeyPatch.context() as patch:
            usage = shutil.disk_usage(out)._replace(free=10**6)
            patch.setattr(shutil, "disk_usage", lambda folder: usage)
            assert send(running.port, images[11:]) == [0xA700]
        assert send(running.port, images[11:]) == [0]
        assert referenced(whole := workstation.get(2))[1] == 12 and contourer.CUT_SHORT not in description(whole)


def test_a_series_whose_first_images_met_a_full_queue_is_flagged(unbroken, out, workstation):
    images = slices(scan())
    with node(unbroken, out, send_to=workstation.address) as running:
        association = associate(running.port)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(spool, "MAX_WAITING_SERIES", 0)
            assert [association.send_c_store(image).Status for image in images[:4]] == [0xA700] * 4
        assert [association.send_c_store(image).Status for image in images[4:]] == [0] * 8
        association.release()
        assert contourer.CUT_SHORT in description(workstation.get())
        send(running.port, images[:4])
        assert referenced(whole := workstation.get(2))[1] == 12 and contourer.CUT_SHORT not in description(whole)


@pytest.mark.parametrize("limit", ["MAX_WAITING_SERIES", "write_durably"])
def test_refused_images_are_still_missed_after_a_restart(unbroken, out, workstation, limit):
    images, full = slices(scan()), raising(OSError(errno.ENOSPC, "No space left on device"))
    with pytest.MonkeyPatch.context() as patch, node(unbroken, out, quiet="1h") as running:
        patch.setattr(spool, limit, 0 if limit.isupper() else lambda *arguments: full())
        assert send(running.port, images[:4]) == [0xA700] * 4
    with node(unbroken, out, send_to=workstation.address) as running:
        send(running.port, images[4:])
        assert contourer.CUT_SHORT in description(workstation.get())
        send(running.port, images[:4])
        assert contourer.CUT_SHORT not in description(workstation.get(2))
    assert list(next(out.glob("received/*")).glob("[!.]*.refused")) == []


def test_a_scan_that_may_lie_otherwise_than_the_training_scans_is_flagged(unbroken, tmp_path, out, workstation):
    model = shutil.copytree(unbroken / "model", tmp_path / "model")
    card = json.loads((model / "model.json").read_text())
    card["experience"] |= {"assumptions": [NO_ORIENTATION], "stored_orientation": asdict(Orientation((2, 1, 0), (0,)))}
    (model / "model.json").write_text(json.dumps(card))
    with node(model, out, send_to=workstation.address) as running:
        send(running.port, slices(scan()))
        assert "stated no orientation" in description(workstation.get())


def test_a_series_that_keeps_failing_is_given_up(unbroken, out, monkeypatch, log):
    monkeypatch.setattr(contourer, "MAX_ATTEMPTS", 2)
    monkeypatch.setattr(Segmenter, "predict", lambda *arguments: int(NAME))
    with node(unbroken, out) as running:
        send(running.port, [*slices(scan()), *slices(scan(1, depths_mm=4 * (np.arange(12) // 2)))])
        until(lambda: is_idle(out))
    assert log.text.count("tried again") == 2 and "Quixote" not in log.text
    for phrase in ("ValueError; given up", "one volume"):
        assert any(text.startswith("failed:") and phrase in text for text in flags(out))


@pytest.mark.parametrize("fatal", [(Segmenter, "predict"), (contourer, "read_export")])
def test_a_series_that_keeps_stopping_the_node_gets_a_row(two_channels, out, monkeypatch, fatal):
    with node(two_channels, out) as running:
        send(running.port, slices(scan()))
        until(lambda: is_idle(out))
    with node(two_channels, out, quiet="1h") as running:
        send(running.port, slices(scan(modality="PT")))
    monkeypatch.setattr(contourer, "MAX_ATTEMPTS", 2)
    monkeypatch.setattr(*fatal, lambda *arguments: sys.exit())
    for _ in range(2 if fatal[0] is Segmenter else 3):
        with pytest.raises(SystemExit), node(two_channels, out) as running:
            running.wait()
    with node(two_channels, out):
        until(lambda: is_idle(out))
    (row,) = (row for row in read_csv(out / "cases.csv") if "given up after 2" in row["flags"])
    assert row["case"].startswith("CT" if fatal[0] is Segmenter else "PET") and "the node stopped" in row["flags"]


def test_images_are_deleted_in_time_but_never_before_their_turn(unbroken, out, workstation):
    images = scan()
    with node(unbroken, out, quiet="1h") as running:
        send(running.port, slices(images))
    for path in stored(out):
        os.utime(path, (0, time.time() - 8 * 86400))
    (notes := stored(out)[0].with_name("notes.dcm")).write_text("mine")
    with node(unbroken, out, send_to=workstation.address, keep="1s") as running:
        assert referenced(workstation.get())[1] == 12
        until(lambda: stored(out) == [notes])
        send(running.port, slices(images, slice(3)))
        assert "it has 3 slices, and the contour that it replaces had 12" in description(workstation.get(2))


def test_a_watched_folder_is_read_once_and_left_as_it_is(unbroken, tmp_path, workstation, log):
    inbox, images = tmp_path / "inbox", scan()
    out, last = inbox / "out", images.write(inbox / NAME).paths[-1]
    whole = last.read_bytes()
    last.write_bytes(whole[:-100])
    (inbox / f"{NAME}.nii.gz").write_text("no DICOM")
    with node(unbroken, out, port=None, watch=inbox, send_to=workstation.address) as running:
        assert running.port is None and "damaged" in description(workstation.get())
        last.write_bytes(whole)
        assert referenced(workstation.get(2)) == (images.uid, 12)
        until(lambda: is_idle(out))
    before = contents(inbox / NAME)
    with watching(spool.Spool, "store") as calls, node(unbroken, out, watch=inbox, send_to=workstation.address):
        other = scan(1).write(tmp_path / "more")
        shutil.move(shutil.make_archive(tmp_path / "more", "zip", tmp_path / "more"), inbox)
        assert referenced(workstation.get(3)) == (other.uid, 12)
    assert len(calls) == 12 and contents(inbox / NAME) == before and len(before) == 12
    assert "not DICOM" in log.text and "Quixote" not in log.text


def test_only_listed_senders_get_in(unbroken, out):
    with node(unbroken, out, allow=[f"SCANNER@{LOOPBACK}", "PACS@127.0.1.0/24"]) as running:
        for caller, called in (("PACS", "AUTOSEG"), ("OTHER", "AUTOSEG"), ("SCANNER", "OTHER")):
            assert associate(running.port, caller, called).is_rejected
        assert send(running.port, slices(scan(), slice(1)), called="ANY-SCP") == [0]
    with node(unbroken, out, allow="127.0.1.0/24") as running:
        assert not associate(running.port).is_established


@pytest.mark.filterwarnings("ignore")
def test_limits_hold_and_no_uid_names_a_path(unbroken, tmp_path, out, monkeypatch, log):
    for name, limit in (("MAX_IMAGE_BYTES", 10_000), ("MAX_SERIES_IMAGES", 3), ("MAX_WAITING_SERIES", 2)):
        monkeypatch.setattr(spool, name, limit)
    odd, unnamed, large = slices(scan(uid="../../up"), slice(3))
    odd.SOPInstanceUID, unnamed.SeriesInstanceUID, large.PixelData = "../../../Quixote", "", bytes(20_000)
    log.clear()
    with node(unbroken, out, quiet="1h") as running:
        assert send(running.port, [odd, unnamed]) == [0, 0xC000]
        assert send(running.port, [*slices(scan(1), slice(4)), *slices(scan(2), slice(1))]) == [0, 0, 0, 0xC000, 0xA700]
        assert send(running.port, [large]) == [None]
        with socket.create_connection((LOOPBACK, running.port), timeout=PATIENCE_SECONDS) as connection:
            connection.sendall(struct.pack(">BBL", 1, 0, 20_000))
            assert connection.recv(1) == b""
    assert len(stored(out)) == 4 and [path.name for path in tmp_path.iterdir()] == ["out"]
    assert "Quixote" not in log.text and log.text.count("over 10,000 bytes") == 2


def certificate(folder, name):
    files = folder / f"{name}.pem", folder / f"{name}.key"
    options = f"req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN={name} -days 1"
    address = ["-addext", f"subjectAltName=IP:{LOOPBACK}"]
    subprocess.run(["openssl", *options.split(), *address, "-out", files[0], "-keyout", files[1]], check=True)
    return files


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
def test_tls_holds_in_both_directions(unbroken, tmp_path, out, workstation, log):
    own, friend, stranger = (certificate(tmp_path, name) for name in ("own", "friend", "stranger"))

    def context(files, purpose=ssl.Purpose.SERVER_AUTH):
        made = ssl.create_default_context(purpose, cafile=own[0])
        made.verify_mode = ssl.CERT_REQUIRED
        made.load_cert_chain(*files)
        return made

    settings = {"tls_cert": own[0], "tls_key": own[1], "tls_ca": friend[0]}
    with (
        closing(Workstation(context(friend, ssl.Purpose.CLIENT_AUTH))) as known,
        closing(Workstation(context(stranger, ssl.Purpose.CLIENT_AUTH))) as unknown,
        node(unbroken, out, send_to=[known.address, unknown.address, f"tcp://{workstation.address}"], **settings) as up,
        socket.create_connection((LOOPBACK, up.port)),
    ):
        assert not associate(up.port).is_established
        assert not associate(up.port, tls_args=(context(stranger), LOOPBACK)).is_established
        assert set(send(up.port, slices(scan()), tls_args=(context(friend), LOOPBACK))) == {0}
        assert known.get() == workstation.get()
        until(lambda: f"wait for {unknown.address}" in log.text)
    assert not unknown.received


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"send_to": "PACS:104"}, "AE@HOST:PORT"),
        ({"send_to": "PACS@127.0.0.1:70000"}, "AE@HOST:PORT"),
        ({"send_to": "PACS@127.0..1:104"}, "AE@HOST:PORT"),
        ({"ae_title": "A" * 17}, "no AE title"),
        ({"host": "0.0.0.0"}, "--allow"),
        ({"allow": "PACS@127.0.0.1:104"}, "without a port"),
        ({"port": 70000}, "no port"),
        ({"keep": "7"}, "--keep 7"),
        ({"watch": "nowhere"}, "not a folder"),
        ({"tls_cert": __file__}, "PEM"),
        ({"tls_key": __file__}, "--tls-cert"),
    ],
)
def test_wrong_settings_are_refused_before_anything_starts(unbroken, out, settings, cause):
    with pytest.raises(autoseg.InputError, match=cause):
        node(unbroken, out, **settings)
    assert not out.exists()


def test_a_folder_and_a_port_serve_one_node(unbroken, out, command):
    with node(unbroken, out) as running:
        same_folder = command("serve", unbroken, "-o", out, "--port", 0)
        same_port = command("serve", unbroken, "-o", out.with_name("other"), "--port", running.port)
    assert (same_folder.code, same_port.code) == (2, 2)
    assert "Another node" in same_folder.err and "cannot be opened" in same_port.err
