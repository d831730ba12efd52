"""Runs cases through `ferrule test`."""

import json
import os
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .case import Case


@dataclass(frozen=True)
class Verdict:
    status: str  # "passed", "wrong", "unsupported", "error", "crashed" or "hung"
    message: str = ""


@dataclass(frozen=True)
class Runner:
    binary: Path
    device: str
    flags: Sequence[str]
    seconds_per_case: float

    def command(self, *folders: Path) -> list[str]:
        device = "cuda" if self.device == "standin" else self.device
        return [str(self.binary), "test", "--strict", "--device", device, *self.flags, *map(str, folders)]

    def run(self, cases: Sequence[Case]) -> list[Verdict]:
        with tempfile.TemporaryDirectory(prefix="ferrule-differential-") as scratch:
            return self._run_folders([case.write(Path(scratch, str(i))) for i, case in enumerate(cases)])

    def _run_folders(self, folders: Sequence[Path]) -> list[Verdict]:
        """One process runs them all. If it dies, each gets its own, to find the culprit."""
        outcome = self._run_process(folders)
        if not isinstance(outcome, Verdict):
            return outcome
        if len(folders) == 1:
            return [outcome]
        verdicts = [self._run_folders([folder])[0] for folder in folders]
        if not any(verdict.status == outcome.status for verdict in verdicts):
            verdicts[0] = Verdict(outcome.status, f"only with the {len(folders) - 1} after it: {outcome.message}")
        return verdicts

    def _run_process(self, folders: Sequence[Path]) -> list[Verdict] | Verdict:
        environment = {"FERRULE_THREADS": "2", **os.environ}
        if self.device == "standin":
            environment |= {"LD_LIBRARY_PATH": str(self.binary.parent / "standin"), "STANDIN_STRICT": "1"}
        command, limit = [*self.command(*folders), "--json"], self.seconds_per_case * (1 + len(folders) / 5)
        try:
            done = subprocess.run(
                command, capture_output=True, errors="replace", env=environment, timeout=limit, check=False
            )
        except subprocess.TimeoutExpired:
            return Verdict("hung", f"no answer in {limit:.0f} s")
        try:
            cases = json.loads(done.stdout)["cases"]
        except json.JSONDecodeError:
            cases = []
        verdicts = [Verdict(case["status"], case["message"] or "") for case in cases]
        if len(verdicts) != len(folders) or done.returncode != any(v.status != "passed" for v in verdicts):
            return Verdict("crashed", f"exit status {done.returncode}: {done.stderr.strip()[-2000:]}")
        return verdicts
