"""Makes the requests that a model takes: tokens, pairs of texts, images and audio."""

import base64
import io
import wave
from random import Random
from typing import Any, NamedTuple

from PIL import Image

from cgcheck.core.live import Serving

_COMPLETIONS, _POOLING = "/v1/completions", "/pooling"
_CHAT, _TRANSCRIPTIONS = "/v1/chat/completions", "/v1/audio/transcriptions"
_FIRST_TOKEN = 1000
"""Special tokens have the first ids or the last."""
_MOTIFS = (23, 61, 509, 4099)
_WORDS = ("river", "stone", "city", "light", "paper", "winter", "music", "garden", "north", "bread")
_SAMPLES_A_SECOND = 16_000


class Request(NamedTuple):
    path: str
    body: dict[str, Any]
    audio: bytes = b""
    """With it, the request is a form."""

    @property
    def is_tokens(self) -> bool:
        """Its length is then known."""
        return self.path in (_COMPLETIONS, _POOLING) and "messages" not in self.body

    @property
    def is_chat(self) -> bool:
        return self.path == _CHAT

    def longer(self, tokens: int, salt: str) -> "Request":
        """A chat with so many more tokens, whose image or sound no cache has."""
        ((part, text),) = (message["content"] for message in self.body["messages"])
        content = [part | {"uuid": salt}, text | {"text": text["text"] + " a" * tokens}]
        changes = {"messages": [{"role": "user", "content": content}], "cache_salt": salt}
        return self._replace(body=self.body | changes)

    def alone(self, answer: Any, salt: str) -> "Request":
        """The same tokens on an empty cache, in one prefill if the API allows."""
        body = self.body if self.audio else self.body | {"cache_salt": salt}
        if self.path == _COMPLETIONS:
            body |= {"prompt": self.with_answer(answer), "max_tokens": 1}
        return self._replace(body=body)

    def with_answer(self, answer: Any) -> list[int]:
        """Of a completion, all tokens that the server has computed."""
        return [*self.body["prompt"], *answer["choices"][0]["token_ids"][:-1]]


class Requests:
    def __init__(self, serving: Serving, rng: Random) -> None:
        self._tasks, self._rng = serving.tasks, rng
        self._tokens = range(min(_FIRST_TOKEN, serving.vocabulary // 8), serving.vocabulary // 2)
        self.generates = "generate" in self._tasks
        self.transcribes = "transcription" in self._tasks and not self.generates
        others = {
            "image": not self.transcribes and "image" in serving.media and self.image,
            "audio": not self.transcribes and "audio" in serving.media and self.sound,
            "transcription": self.generates and "transcription" in self._tasks and self.speech,
            "score": "classify" in self._tasks and self.score,
        }
        self.others = {name: make for name, make in others.items() if callable(make)}
        """What else it may take, by name."""
        sent = {*self.others, *(["audio"] if self.transcribes else [])}
        self.unsent = [name for name in serving.media if name not in sent]

    def prompt(self, length: int) -> list[int]:
        """A trained model attends sharply to what repeats, so a wrong key then shows."""
        motif = self._rng.choices(self._tokens, k=self._rng.choice(_MOTIFS))
        return (motif * (length // len(motif) + 1))[:length]

    def plain(self, prompt: list[int], tokens: int) -> Request:
        """The model's main kind. Not every kind has a prompt, or generates tokens."""
        if self.generates:
            body = {"prompt": prompt, "return_token_ids": True}
            return Request(_COMPLETIONS, body | _greedily("max_tokens", tokens))
        if self.transcribes:
            return self.speech(tokens)
        return Request(_POOLING, {"input": prompt, "encoding_format": "base64"})

    def together(self, prompts: list[list[int]], tokens: int) -> list[Request]:
        """In as few requests as the API allows."""
        if self.transcribes:
            return [self.speech(tokens) for _ in prompts]
        path, body, _ = self.plain([], tokens)
        return [Request(path, body | {"prompt" if self.generates else "input": prompts})]

    def score(self, tokens: int) -> Request:
        """Only a pair of texts gets token types."""
        texts = (" ".join(self._rng.choices(_WORDS, k=self._rng.randint(1, tokens))) for _ in "12")
        return Request("/score", dict(zip(("text_1", "text_2"), texts, strict=True)))

    def speech(self, tokens: int) -> Request:
        body = {"language": "en"} | _greedily("max_completion_tokens", tokens)
        return Request(_TRANSCRIPTIONS, body, self._wave())

    def image(self, tokens: int) -> Request:
        size = self._rng.randrange(64, 448), self._rng.randrange(64, 448)
        image = Image.frombytes("RGB", (8, 8), self._rng.randbytes(3 * 8 * 8)).resize(size)
        image.save(file := io.BytesIO(), "PNG")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        return self._chat({"type": "image_url", "image_url": {"url": url}}, tokens)

    def sound(self, tokens: int) -> Request:
        audio = {"data": base64.b64encode(self._wave()).decode(), "format": "wav"}
        return self._chat({"type": "input_audio", "input_audio": audio}, tokens)

    def _chat(self, part: dict[str, Any], tokens: int) -> Request:
        """A dual encoder such as CLIP refuses a text beside an image."""
        text = [{"type": "text", "text": "Describe this."}] if self.generates else []
        body = {"messages": [{"role": "user", "content": [part, *text]}]}
        if self.generates:
            return Request(_CHAT, body | _greedily("max_tokens", tokens))
        return Request(_POOLING, body | {"encoding_format": "base64"})

    def _wave(self) -> bytes:
        """A few buzzing tones."""
        tones = (self._rng.randbytes(2 * self._rng.randint(40, 160)) * 40 for _ in range(6))
        with wave.open(file := io.BytesIO(), "wb") as sound:
            sound.setparams((1, 2, _SAMPLES_A_SECOND, 0, "NONE", ""))
            sound.writeframes(b"".join(tones))
        return file.getvalue()


def _greedily(limit: str, tokens: int) -> dict[str, Any]:
    return {limit: tokens, "temperature": 0, "ignore_eos": True}
