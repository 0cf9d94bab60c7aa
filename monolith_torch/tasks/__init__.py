"""What a model is asked to do with each label: its outputs, its loss and its prediction."""

from monolith_torch.tasks.kinds import Binary, Multiclass, Regression, Retrieval
from monolith_torch.tasks.task import Task
from monolith_torch.tasks.task_list import Tasks

__all__ = ["Binary", "Multiclass", "Regression", "Retrieval", "Task", "Tasks"]
