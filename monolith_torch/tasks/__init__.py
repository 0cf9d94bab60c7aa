"""Tasks, which define a model's outputs, loss and prediction for each kind of label."""

from monolith_torch.tasks.kinds import Binary, Multiclass, Regression, Retrieval
from monolith_torch.tasks.task import Task
from monolith_torch.tasks.task_list import Tasks

__all__ = ["Binary", "Multiclass", "Regression", "Retrieval", "Task", "Tasks"]
