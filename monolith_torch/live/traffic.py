"""Traffic against a running loop, and what it shows."""

import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import cast

import numpy as np

from monolith_torch.live.client import Client
from monolith_torch.live.loop import LiveLoop
from monolith_torch.live.usage import Usage, clock
from monolith_torch.live.users import SHOWN, Impressions, Users
from monolith_torch.metrics import Auc, Scored
from monolith_torch.serving.load import load

_TICK_SECONDS = 0.1
_HEADER = " time  impressions  clicked  served AUC  frozen AUC  version  staleness"


class Traffic:
    def __init__(self, loop: LiveLoop, client: Client, users: Users) -> None:
        self._loop, self._client, self._users = loop, client, users
        self._recent: list[Impressions] = []
        self._aucs: list[tuple[float, float]] = []
        self._is_server_down = False
        self.usage, self.answered, self.failed, self.missed = Usage(), 0, 0, 0

    def run(self, seconds: float, rate: int, faults: deque[tuple[float, str]], report_every: float) -> None:
        print(_HEADER, flush=True)
        started, next_report = time.monotonic(), report_every
        while (now := time.monotonic() - started) < seconds or faults:
            if faults and faults[0][0] <= now and self._loop.kill(victim := faults[0][1]):
                print(f"{clock(now):>5}  kill -9 of the {victim}", flush=True)
                self._is_server_down |= victim == "model server"
                faults.popleft()
            self._loop.revive()
            self._visit(max(round(rate * _TICK_SECONDS / SHOWN), 1))
            if now >= next_report:
                self._report(now)
                next_report += report_every
            time.sleep(max(started + now + _TICK_SECONDS - time.monotonic(), 0))

    def summary(self) -> str:
        visits = f"Rounds of visits: {self.answered:,} answered, {self.failed} failed"
        lines = [self.usage.summary(), ""] if self._aucs else []
        lines += [f"{visits}, {self.missed} missed while the model server was down."]
        lines.append(f"Alarms of the guard: {self._loop.alarms}.")
        if self._aucs:
            served, frozen = np.mean(self._aucs, axis=0)
            lines.append(f"Mean AUC: {served:.4f} served, {frozen:.4f} frozen.")
        return "\n".join(lines)

    def check_served_model(self) -> None:
        """Stop the trainer, and wait until the server gives the predictions of its last snapshot."""
        loop, before = self._loop, self._deltas()
        loop.wait_until(lambda: len(self._deltas() - before) > 1, "the trainer to be up")
        loop.jobs.pop("trainer").stop()
        probe = {"user_id": np.arange(1000), "item_id": np.arange(1000) % 200, "price": 10.0}
        expected = load(loop.run_dir).predict(probe)

        def agrees() -> bool:
            return self._client.is_ready() and np.array_equal(self._client.predict(probe), expected)

        loop.wait_until(agrees, "the server to give the trainer's predictions")

    def _deltas(self) -> set[Path]:
        return set(self._loop.run_dir.glob("sync/deltas/*.json"))

    def _visit(self, count: int) -> None:
        try:
            self._recent.append(self._users.visit(count))
        except OSError as error:
            if self._is_server_down:
                self.missed += 1
            else:
                self.failed += 1
                print(f"A request failed: {error}", flush=True)
        else:
            self.answered, self._is_server_down = self.answered + 1, False

    def _report(self, now: float) -> None:
        loop, (recent, self._recent) = self._loop, (self._recent, [])
        self.usage.sample(now, loop.processes(), loop.folders())
        line = f"{clock(now):>5}  {sum(len(each.clicks) for each in recent):>11,}"
        if len({clicked for each in recent for clicked in each.clicks.tolist()}) == 2:  # or there is no AUC
            clicks, served, frozen = (np.concatenate(part) for part in zip(*recent, strict=True))
            self._aucs.append((_auc(clicks, served), _auc(clicks, frozen)))
            line += "  {:>7.1%}  {:>10.4f}  {:>10.4f}".format(clicks.mean(), *self._aucs[-1])
            with suppress(OSError, KeyError):
                metrics = self._client.metrics()
                line += f"  {metrics['monolith_model_version']:>7.0f}"
                line += f"  {metrics['monolith_staleness_seconds']:>7.1f} s"
        print(line, flush=True)


def _auc(clicks: np.ndarray, probabilities: np.ndarray) -> float:
    auc = Auc()
    auc.update(Scored(probabilities, probabilities, clicks, np.ones(len(clicks))))
    return cast(float, auc.compute())  # the caller has both classes
