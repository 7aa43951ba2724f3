"""What a model must do, the models that come with Mutoscope, and how a job runs through one."""

from mutoscope.models.interface import Clip, Model, Params, Task
from mutoscope.models.reporter import Reporter

__all__ = ["Clip", "Model", "Params", "Reporter", "Task"]
