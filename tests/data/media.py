"""Audio files as phones, browsers and video calls save them."""

import io

import av
import numpy as np

FORMATS = {
    "m4a": ("ipod", "aac"),
    "lossless.m4a": ("ipod", "alac"),
    "aac": ("adts", "aac"),
    "webm": ("webm", "libopus"),
    "mkv": ("matroska", "aac"),
    "mp4": ("mp4", "aac"),
    "mp3": ("mp3", "libmp3lame"),
}


class _Unseekable:
    def __init__(self, file):
        self.write = file.write


def encode(samples, rate, container, codec, *, piped=False, video=0, tracks=1, times=lambda frame: frame, **options):
    """`samples` are [frames] or [frames, channels]. `video` is in seconds, and `times` moves each frame's time."""
    samples, file = np.float32(samples).reshape(len(samples), -1), io.BytesIO()
    layout = {1: "mono", 2: "stereo", 8: "7.1"}[samples.shape[1]]
    with av.open(_Unseekable(file) if piped else file, "w", container, container_options=options) as output:
        pictures = (
            output.add_stream("libvpx" if container == "webm" else "mpeg4", 5, width=16, height=16) if video else 0
        )
        streams = [output.add_stream(codec, rate, layout=layout) for _ in range(tracks)]
        if codec == "wmav2":  # It has no default.
            streams[0].bit_rate = 64000
        for _ in range(5 * video):
            output.mux(pictures.encode(av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))))
        for stream in streams:
            frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), "flt", layout)
            frame.sample_rate, frame.pts = rate, 0
            for packet in [*stream.encode(frame), *stream.encode(None)]:
                packet.pts = packet.dts = times(packet.pts)
                output.mux(packet)
        output.mux(pictures.encode(None) if video else [])
    return file.getvalue()
