"""A demo's directory, and the settings of the levels that run in it."""

from dataclasses import dataclass
from pathlib import Path

from bids_app.cli.configure import resolve_settings
from bids_app.core.errors import UsageError
from bids_app.core.options import Settings
from bids_app.dataset import files


@dataclass(frozen=True)
class DemoWorkspace:
    """The directory of one demo. It holds two simulated datasets, and the outputs for each."""

    directory: Path
    seed: int
    nprocs: int

    @classmethod
    def create(cls, directory: Path, kind: str, group_size: int | None, seed: int, nprocs: int | None) -> DemoWorkspace:
        """Create or resume the demo of this `kind`, `group_size` and `seed` in `directory`.

        Raises
        ------
        UsageError
            If a subdirectory that the demo writes to holds any other data, such as those of a different demo.
        """
        flags = {"bids_dir": directory, "output_dir": directory, "random_seed": seed}
        settings = resolve_settings(flags if nprocs is None else flags | {"nprocs": nprocs})
        workspace = cls(directory, seed, settings.values["nprocs"])
        record_path = directory / "demo.json"
        record = {"kind": kind, "subjects_per_group": group_size, "random_seed": seed}
        if not (record_path.exists() and files.read_json(record_path) == record):
            workspace._require_empty_subdirectories()
            files.write_json(record_path, record)
        return workspace

    @property
    def study_directory(self) -> Path:
        return self.directory / "bids"

    @property
    def prediction_input_directory(self) -> Path:
        return self.directory / "new"

    @property
    def derivatives_directory(self) -> Path:
        return self.directory / "derivatives"

    @property
    def predictions_directory(self) -> Path:
        return self.directory / "predictions"

    def _require_empty_subdirectories(self) -> None:
        for subdirectory in (
            self.study_directory,
            self.prediction_input_directory,
            self.derivatives_directory,
            self.predictions_directory,
        ):
            if subdirectory.exists() and any(subdirectory.iterdir()):
                raise UsageError(f"{subdirectory} holds data that this demo did not create; choose another OUTPUT_DIR")

    def _build_settings(self, bids_directory: Path, output_directory: Path, flags: dict[str, object]) -> Settings:
        directories = {"bids_dir": bids_directory, "output_dir": output_directory}
        return resolve_settings(directories | {"random_seed": self.seed, "nprocs": self.nprocs} | flags)

    def build_study_settings(self, **flags: object) -> Settings:
        """Return the settings of the participant and group levels."""
        return self._build_settings(self.study_directory, self.derivatives_directory, flags)

    def build_predict_settings(self, **flags: object) -> Settings:
        """Return the settings of the predict level, with the model that the group level saves."""
        flags["model"] = self.derivatives_directory / "group/main/model"
        return self._build_settings(self.prediction_input_directory, self.predictions_directory, flags)
