"""What FFmpeg decodes, and audio that is damaged, joined or wired wrongly."""

import contextlib
import io
import json
import tracemalloc

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from rnnt import prepare
from rnnt.data.audio import read_audio, read_utterance
from rnnt.data.audio.pipe import Pipe
from rnnt.data.audio.read import read_blocks, read_header
from rnnt.data.audio.samples import BlockConverter, convert_samples
from rnnt.data.corpus import Utterance
from rnnt.data.sources import load_corpus
from rnnt.errors import UserError
from tests.data import media
from tests.data.corpora import noise, write_audio, write_jsonl
from tests.data.test_audio import chirp, encode, rms

RATE = 16000
SOUND = chirp(4, RATE)


def assert_holds(samples, expected, within=0.08):
    """`expected` starts within `within` seconds, which a codec's priming takes where no header says to skip it."""
    lag = np.correlate(samples[: 8000 + round(within * RATE)], expected[:8000]).argmax()
    assert len(samples) - len(expected) in range(2 * round(within * RATE) + 1)
    assert rms(samples[lag : lag + len(expected)] - expected[: len(samples) - lag]) < 0.04


def piped(content):
    return Pipe(io.BufferedReader(io.BytesIO(content)), "standard input", RATE)


@pytest.mark.parametrize("suffix", media.FORMATS)
def test_a_format_reads_alike_from_a_path_bytes_a_pipe_and_a_corpus(tmp_path, suffix, caplog):
    stereo = np.stack([1.5 * chirp(4, 48000), 0.5 * chirp(4, 48000)], axis=1)
    content = media.encode(stereo, 48000, *media.FORMATS[suffix], video=5 * (suffix in ("mp4", "webm")))
    (path := tmp_path / f"a: b.{suffix}").write_bytes(content)
    samples = read_audio(str(path), RATE)
    assert_holds(samples, SOUND)
    np.testing.assert_array_equal(read_audio(content, RATE), samples)
    np.testing.assert_allclose(np.concatenate(list(piped(content).blocks(RATE)))[:63000], samples[:63000], atol=1e-5)
    with piped(content).spooled() as copy:
        np.testing.assert_allclose(np.concatenate(list(read_blocks(copy, RATE))), samples, atol=1e-5)
    rows = [{"audio": str(path), "text": ""}, {"audio": str(path), "text": "", "offset": 2.25, "duration": 0.5}]
    whole, part = load_corpus(rows)
    assert whole.duration == pytest.approx(len(samples) / RATE, abs=0.03)
    segment, native = read_utterance(part._replace(channel=0), 48000), read_audio(content, 48000)
    slack = 48 if suffix in ("webm", "mkv") else 0  # Matroska's times are whole milliseconds.
    starts = range(108000 - slack, 108001 + slack)
    assert min(rms(segment - 1.5 * native[start : start + 24000]) for start in starts) < 0.02
    with pytest.raises(UserError, match=r"4\.0\d s long, but the row asks for 9"):
        read_utterance(part._replace(offset=9.0), RATE)
    assert not caplog.text


@pytest.mark.parametrize(
    ("container", "codec", "options"),
    [("webm", "libopus", {}), ("flac", "flac", {}), ("mp4", "aac", {"movflags": "frag_keyframe+empty_moov"})],
)
def test_a_live_recording_states_no_length(container, codec, options, caplog):
    content = media.encode(SOUND, RATE, container, codec, piped=True, **options)
    assert_holds(read_audio(content, RATE), SOUND)
    assert read_header(content).seconds == pytest.approx(4, abs=0.1) and not caplog.text


@pytest.mark.parametrize(
    ("container", "codec", "is_piped"),
    [
        ("asf", "wmav2", False),
        ("avi", "libmp3lame", False),
        ("flv", "aac", False),
        ("wav", "g722", False),
        ("ogg", "flac", False),
        ("caf", "pcm_s16be", True),
        ("caf", "alac", False),
    ],
)
def test_what_libsndfile_cannot_read_never_goes_to_it(container, codec, is_piped, monkeypatch):
    content = media.encode(SOUND, RATE, container, codec, piped=is_piped)
    monkeypatch.setattr(soundfile, "SoundFile", None)
    samples = read_audio(content, RATE)
    assert len(samples) / RATE == pytest.approx(4, abs=0.15)
    assert np.abs(np.fft.rfft(samples[RATE : 2 * RATE])).argmax() in range(380, 620)  # The chirp's second second.


@pytest.mark.parametrize("suffix", ["m4a", "webm", "mkv", "mp3"])
def test_a_cut_off_file_is_refused(tmp_path, suffix):
    (path := tmp_path / "a").write_bytes(media.encode(SOUND, RATE, *media.FORMATS[suffix])[:-3000])
    with pytest.raises(UserError, match="truncated"):
        read_audio(str(path), RATE)


@pytest.mark.parametrize("kind", [("OGG", "VORBIS"), ("OGG", "OPUS"), ("MP3", None)])
@pytest.mark.parametrize("second", ["the same", "another"])
def test_joined_files_are_read_to_the_end(tmp_path, kind, second, capfd, caplog):
    first, tag = encode(SOUND, RATE, *kind), b"ID3\4\0\0\0\0\0\x0a" + bytes(10) if kind[0] == "MP3" else b""
    (path := tmp_path / "a").write_bytes(first + tag + (first if second == "the same" else encode(SOUND, RATE, *kind)))
    samples = read_audio(str(path), RATE)
    assert_holds(samples[:64000], SOUND)
    assert_holds(samples[64000:], SOUND, within=0.15)
    assert read_header(str(path)).seconds == pytest.approx(len(samples) / RATE, abs=0.05)
    assert rms(read_utterance(Utterance("a", str(path), 1.0, "", offset=6.0), RATE)) > 0.25
    assert not capfd.readouterr().err and not caplog.text


@pytest.mark.parametrize("container", ["FLAC", "AIFF", "AU", "CAF", "RF64", "M4A"])
def test_joined_files_of_which_only_the_first_is_read_get_a_warning(tmp_path, container, caplog):
    hiss = noise(RATE) / 32768
    content = media.encode(hiss, RATE, "ipod", "alac") if container == "M4A" else encode(hiss, RATE, container)
    assert len(read_audio(content + b"TAG" + bytes(125), RATE)) == RATE and not caplog.text
    (path := tmp_path / "a").write_bytes(2 * content)
    assert len(read_audio(str(path), RATE)) == len(read_audio(2 * content, RATE)) == RATE
    assert caplog.text.count("several files joined") == 2


def test_joined_wav_files_are_not_cut_short_in_silence(caplog):
    content = encode(SOUND, RATE, "WAV")
    with pytest.raises(UserError, match="goes on past its stated end"):
        read_audio(2 * content, RATE)
    assert sum(map(len, piped(content).blocks(RATE))) == len(SOUND) and not caplog.text
    assert sum(map(len, piped(2 * content).blocks(RATE))) == len(SOUND) and "goes on past the end" in caplog.text


def test_a_caf_file_is_read_from_a_pipe_and_refused_if_cut_off():
    content = encode(SOUND, RATE, "CAF")
    assert_holds(np.concatenate(list(piped(content).blocks(RATE))), SOUND)
    with pytest.raises(UserError, match=r"truncated.*ffmpeg -i FILE "):
        read_audio(content[:50000], RATE)


@pytest.mark.parametrize("container", ["WAV", "AIFF", "AU", "FLAC"])
def test_an_id3_tag_may_precede_any_format(tmp_path, container):
    (path := tmp_path / "a").write_bytes(b"ID3\3\0\0\0\0\x10\0" + bytes(2048) + encode(noise(RATE), RATE, container))
    for source in (str(path), path.read_bytes()):
        np.testing.assert_array_equal(read_audio(source, RATE), noise(RATE) / 32768)


def test_parts_at_other_rates_keep_their_pitch_or_are_refused():
    stereo = np.stack([chirp(4, 44100)] * 2, axis=1)
    assert_holds(read_audio(encode(SOUND, RATE, "MP3") + encode(stereo, 44100, "MP3"), RATE)[64000:], SOUND, 0.15)
    with pytest.raises(UserError, match="joins streams of different kinds"):
        read_audio(encode(SOUND, RATE, "OGG") + encode(stereo, 44100, "OGG"), RATE)


def test_a_damaged_frame_gives_one_warning_and_keeps_the_rest(tmp_path, capfd, caplog):
    content = bytearray(media.encode(SOUND, RATE, "mp3", "libmp3lame"))
    for start in (5000, 7000):
        content[start : start + 100] = bytes(100)
    (path := tmp_path / "a.mp3").write_bytes(content)
    samples = read_audio(str(path), RATE)
    assert len(samples) == pytest.approx(64000, abs=1200) and rms(samples[:16000] - SOUND[:16000]) < 0.03
    assert len(caplog.records) == 1 and f"{path} has damaged" in caplog.text and not capfd.readouterr().err


def test_a_muted_stretch_keeps_the_times_after_it(caplog):
    content = media.encode(SOUND, RATE, "webm", "libopus", times=lambda frame: frame + 3 * RATE * (frame >= 2 * RATE))
    samples = read_audio(content, RATE)
    assert len(samples) / RATE == pytest.approx(7, abs=0.02) == read_header(content).seconds
    assert rms(samples[34000:78000]) == 0 and rms(samples[82000:]) > 0.25 and "first at 2.0" in caplog.text


def test_tracks_and_channels(caplog):
    assert_holds(read_audio(media.encode(SOUND, RATE, "mp4", "aac", tracks=2), RATE), SOUND)
    assert "2 audio tracks" in caplog.text
    surround = media.encode(np.outer(SOUND, np.eye(8)[1]), RATE, "ipod", "aac")
    assert_holds(8 * read_audio(surround, RATE), SOUND)
    with pytest.raises(UserError, match="no audio track"):
        read_audio(media.encode(SOUND, RATE, "mp4", "aac", video=1, tracks=0), RATE)


def test_a_playlist_opens_no_other_file(tmp_path):
    write_audio(tmp_path / "a.wav")
    (tmp_path / "list.m4a").write_text("ffconcat version 1.0\nfile a.wav\n")
    with pytest.raises(UserError, match="unknown format"):
        read_audio(str(tmp_path / "list.m4a"), RATE)


@pytest.mark.parametrize("samples", [noise(16000), np.int16(np.r_[np.zeros(99), noise(16000)])])
def test_a_wav_whose_recorder_was_killed(samples, caplog):
    content = bytearray(encode(np.int16(samples), RATE, "WAV"))
    content[4:8], content[40:44] = (36).to_bytes(4, "little"), bytes(4)
    np.testing.assert_array_equal(read_audio(bytes(content), RATE), samples / 32768)
    content[4:8], content[40:44] = (8036).to_bytes(4, "little"), (8000).to_bytes(4, "little")
    assert len(read_audio(bytes(content), RATE)) == 4000 and "goes on past the end" in caplog.text


def test_channels_that_cancel_give_one_of_them(caplog):
    samples = np.float32(SOUND)
    stereo = np.stack([samples, -samples], axis=1)
    np.testing.assert_array_equal(read_audio(encode(stereo, RATE, "WAV", "FLOAT"), RATE), samples)
    np.testing.assert_array_equal(convert_samples(stereo, RATE, RATE), samples)
    whole = BlockConverter(RATE, RATE).convert(stereo)
    np.testing.assert_array_equal(whole[300:], samples[300:])
    np.testing.assert_array_equal(
        np.concatenate([*map(BlockConverter(RATE, RATE).convert, np.split(stereo, 640))]), whole
    )
    assert len(caplog.records) == caplog.text.count("cancel each other") == 4


def test_unrelated_channels_are_mixed(caplog):
    channels = np.random.default_rng(0).normal(0, 0.1, (4000, 32)).astype(np.float32)
    for mixed in (convert_samples(channels, RATE, RATE), BlockConverter(RATE, RATE).convert(channels)):
        np.testing.assert_array_equal(mixed, channels.mean(axis=1))
    assert not caplog.text


def test_floats_on_the_scale_of_integers_are_pointed_out(caplog):
    convert_samples(4 * SOUND, RATE, RATE)
    assert not caplog.text
    convert_samples(32768 * SOUND, RATE, RATE)
    BlockConverter(RATE, RATE).convert(32768 * SOUND)
    read_audio(encode(32768 * SOUND, RATE, "WAV", "FLOAT"), RATE)
    assert caplog.text.count("divide them by 32768") == 3


@pytest.mark.parametrize("first", [b"\xff\xff", b"\xff\xfb", b"\xff\xfb\x90\0", b"\xff\xf1", b"G@"])
def test_raw_samples_that_start_like_a_header_stay_raw(first, caplog):
    content = first + noise(RATE).astype("<i2").tobytes()
    np.testing.assert_array_equal(
        np.concatenate(list(piped(content).blocks(RATE))), np.frombuffer(content, "<i2") / 32768
    )
    assert ("taken for raw samples" in caplog.text) == (first != b"\xff\xff")


@pytest.mark.parametrize(
    ("container", "codec", "rate"),
    [
        *(("mp3", "libmp3lame", rate) for rate in (8000, 11025, 22050, 32000, 44100)),
        *(("mp2", "mp2", rate) for rate in (24000, 44100)),
        ("adts", "aac", 44100),
        ("mpegts", "aac", 16000),
    ],
)
def test_a_piped_format_without_a_signature_is_known_by_its_frames(container, codec, rate, caplog):
    options = {"id3v2_version": "0"} if container == "mp3" else {}
    content = media.encode(chirp(2, rate), rate, container, codec, piped=True, **options)
    assert content[:1] in b"\xffG"
    assert_holds(np.concatenate(list(piped(content).blocks(RATE))), SOUND[: 2 * RATE], within=0.15)
    assert not caplog.text


@pytest.mark.parametrize("header", [b"", encode(np.zeros(9 * RATE), RATE, "WAV")[:44]], ids=["raw", "wav"])
def test_a_microphone_is_heard_as_it_speaks_until_ctrl_c(header):
    class Microphone(io.BytesIO):
        def read1(self, size):
            if not (data := self.read(min(size, 3200))):
                raise KeyboardInterrupt
            return data

    source = Microphone(header + noise(4 * RATE).astype("<i2").tobytes())
    blocks = Pipe(source, "standard input", RATE).blocks(RATE)
    heard = [next(blocks)]
    assert source.tell() < 5 * RATE  # Of 8 * RATE bytes. FFmpeg looks at a WAV's first 64 kB.
    with pytest.raises(KeyboardInterrupt):
        for block in blocks:
            heard.append(block)
    np.testing.assert_array_equal(np.concatenate(heard), noise(4 * RATE) / 32768)


def test_prepare_reports_silence_and_shows_three_rows_of_each_cause(tmp_path, capsys):
    write_audio(tmp_path / "silent.wav", np.zeros(RATE))
    write_audio(tmp_path / "inverted.wav", np.stack([SOUND, -SOUND], axis=1))
    rows = [
        {"audio": "silent.wav", "offset": n / 4, "duration": 0.25, "text": t} for n, t in enumerate(["a", "", "[sil]"])
    ]
    rows += [{"audio": "inverted.wav", "offset": n / 8, "duration": 0.1, "text": "a"} for n in range(20)]
    rows += [{"audio": f"speaker {n}/it's {'abcde'[n % 5]}.wav", "text": "a"} for n in range(1078)]
    assert prepare.main(["--json", "--data", str(write_jsonl(tmp_path / "m.jsonl", rows))]) == 2
    printed, logged = capsys.readouterr()
    report = json.loads(printed)
    assert (report["utterances"], len(report["problems"]), len(report["warnings"])) == (22, 1079, 20)
    assert "line 1: " in logged and "only digital silence" in logged
    assert logged.count("--audio_root") == logged.count("cancel each other") == 3
    assert "missing audio: 1,078" in logged and "cancelling channels: 20" in logged and "line 24" in logged
    assert logged.count("are not shown") == 2


def test_training_warns_of_a_few_rows_once(tmp_path, caplog):
    path = str(write_audio(tmp_path / "a.wav", np.stack([SOUND, -SOUND], axis=1)))
    for line in [1, 1, 2, 3, 4, 5] * 2:
        read_utterance(Utterance("a", path, 0.1, "", offset=0.0, origin=f"{tmp_path}/m.jsonl, line {line}"), RATE)
    *shown, last = caplog.messages
    assert [message.split(": ")[0] for message in shown] == [f"{tmp_path}/m.jsonl, line {line}" for line in (1, 2, 3)]
    assert "`rnnt prepare --json` lists every row" in last


def test_prepare_never_holds_a_long_recording(tmp_path):
    with soundfile.SoundFile(tmp_path / "a.wav", "w", RATE, 1) as sound:
        for _ in range(400):
            sound.write(np.int16(1000 * SOUND))
    rows = [{"audio": "a.wav", "text": "a"}, {"audio": "a.wav", "text": "a", "offset": 1}]
    flags = ["--data", str(write_jsonl(tmp_path / "m.jsonl", rows)), f"--output={tmp_path}/shards", "--shards=1"]
    tracemalloc.start()
    code, peak = prepare.main(flags), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert code == 0 and peak < 2 * 400 * len(SOUND)  # Half of one copy in float32.


SAMPLES = [media.encode(SOUND[:RATE], RATE, *kind) for kind in media.FORMATS.values()]
SAMPLES += [encode(SOUND[:RATE], RATE, container) for container in ("WAV", "FLAC", "OGG", "NIST")]


@settings(max_examples=200)
@given(st.sampled_from(range(len(SAMPLES))), st.floats(0, 1), st.binary(max_size=24), st.booleans())
def test_any_damage_gives_samples_or_a_user_error(number, place, junk, cut):
    content, start = SAMPLES[number], int(place**3 * len(SAMPLES[number]))
    with contextlib.suppress(UserError):
        samples = read_audio(content[:start] + junk + (b"" if cut else content[start + len(junk) :]), RATE)
        assert samples.dtype == np.float32 and np.isfinite(samples).all()
