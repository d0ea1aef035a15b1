"""lm-eval's tasks, as items that both sides answer and that are then scored in pairs."""

import io
import json
import logging
import random
from contextlib import redirect_stderr
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import datasets
import numpy as np
from lm_eval.api.metrics import mean
from lm_eval.tasks import TaskManager
from lm_eval.tasks._factory import TaskFactory

from fp8spec.errors import Fp8SpecError
from fp8spec.eval import stats
from fp8spec.eval.divergence import perplexity
from fp8spec.eval.jobs import Encoded, Encoder, Job, Score, different_ids
from fp8spec.eval.suite import Suite, Task
from fp8spec.eval.verdict import Contrast, Findings, Measure

_PREFERRED = ("acc_norm", "acc", "exact_match")
_ROLLING = "loglikelihood_rolling"
_SHOWN = 2


@dataclass(frozen=True)
class Prepared:
    """A task whose items are chosen, and are token ids."""

    name: str
    options: Task
    task: Any  # lm-eval's
    documents: list[int]  # the index of each item in the data set
    requests: list[list[Encoded]]  # for each of the task's instances, one for each repeat
    metric: str
    filter: str

    @property
    def jobs(self) -> list[Job]:
        return [job for repeats in self.requests for request in repeats for job in request.jobs]


def prepare(suite: Suite, data: Path | None, limit: int | None, encoders: tuple[Encoder, Encoder]) -> list[Prepared]:
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    # Indexing lm-eval's thousands of tasks takes a while.
    manager = TaskManager(include_defaults=not all(task.name.endswith(".yaml") for task in suite.tasks))
    for options in suite.tasks:
        if options.name not in manager.task_index and not Path(options.name).is_file():
            close = get_close_matches(options.name, manager.all_tasks, 1)
            hint = f"did you mean {close[0]}?" if close else "`lm_eval ls tasks` lists the known ones"
            raise Fp8SpecError(f"unknown task {options.name!r}; {hint}")
    prepared: dict[str, Prepared] = {}
    for options in suite.tasks:
        with redirect_stderr(io.StringIO()):  # lm-eval's progress bars cannot be turned off
            for name, task in _load(manager, options, data).items():
                if name in prepared:
                    raise Fp8SpecError(f"the task {name} is named twice")
                most = min(filter(None, (limit, options.limit)), default=None)
                try:
                    prepared[name] = _prepare(name, task, options, most, suite.chat, encoders)
                except Fp8SpecError as error:
                    raise Fp8SpecError(f"task {name}: {error}") from error
    return list(prepared.values())


def _load(manager: TaskManager, options: Task, data: Path | None) -> dict[str, Any]:
    class Factory(TaskFactory):
        """The one place where a group's members can be changed before they download their data."""

        def _load_full_config(self, *arguments: Any, **keywords: Any) -> dict[str, Any]:
            config = super()._load_full_config(*arguments, **keywords)
            if not isinstance(config.get("task"), str):
                return config
            if config.get("unsafe_code"):
                raise Fp8SpecError(f"{config['task']} runs code that the model wrote; use `python -m fp8spec.eval`")
            shots = {} if options.shots is None else {"num_fewshot": options.shots}
            return config | shots | (_local(config | shots, data) if data else {})

    manager._factory = Factory()
    try:
        return manager.load(options.name)["tasks"]
    except Fp8SpecError:
        raise
    except Exception as error:  # from the hub's client, datasets, or a task's own code
        remedy = f"check its files in {data}" if data else "if the hub is out of reach, put its data in --data-dir"
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        raise Fp8SpecError(f"cannot load the task {options.name} ({cause}); {remedy} as TASK/SPLIT.jsonl") from error


def _local(config: dict[str, Any], data: Path) -> dict[str, Any]:
    """The changes that make a task read `data`/TASK/SPLIT.jsonl."""
    folder, keys = data / config["task"], ("fewshot_split", "training_split", "validation_split", "test_split")
    needed = [config.get("test_split") or config.get("validation_split")]
    if config.get("num_fewshot"):  # another split would give other examples
        needed += [config[key] for key in keys if config.get(key)][:1]
    if missing := [split for split in needed if not (folder / f"{split}.jsonl").is_file()]:
        raise Fp8SpecError(
            f"{folder / f'{missing[0]}.jsonl'} is missing; save that split of {config.get('dataset_path')} there, "
            "or leave out --data-dir to use the hub"
        )
    splits = datasets.DatasetDict({path.stem: _read_rows(path) for path in sorted(folder.glob("*.jsonl"))})
    return {"custom_dataset": lambda **_: splits} | {key: None for key in keys if config.get(key) not in splits}


def _read_rows(path: Path) -> datasets.Dataset:
    rows = []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        try:
            rows += [dict(json.loads(line))] if line.strip() else []
        except (ValueError, TypeError) as error:
            raise Fp8SpecError(f"{path}, line {number}, is not a JSON object: {error}") from error
    if not rows:
        raise Fp8SpecError(f"{path} is empty")
    return datasets.Dataset.from_list(rows)


def _prepare(
    name: str, task: Any, options: Task, limit: int | None, chat: bool, encoders: tuple[Encoder, Encoder]
) -> Prepared:
    metrics = ["token_perplexity"] if task.OUTPUT_TYPE == _ROLLING else list(task.aggregation())
    metric = options.metric or next((known for known in _PREFERRED if known in metrics), metrics[0])
    filters = [ensemble.name for ensemble in task._filters]
    for key, value, known in (("metric", metric, metrics), ("filter", options.filter or filters[0], filters)):
        if value not in known:
            raise Fp8SpecError(f"it has no {key} {value!r}; use {', '.join(known)}")
    # A random sample, since data sets are often sorted. A larger limit keeps the items of a smaller one.
    order = list(range(len(task.eval_docs)))
    random.Random(0).shuffle(order)
    documents, sides = sorted(order[:limit]), []
    # Examples come from one random stream, so an item keeps its own only if all items draw theirs.
    drawn = bool(limit and task.config.num_fewshot)
    places = {document: place for place, document in enumerate(documents)}
    for encoder in (replace(encoder, max_tokens=options.max_tokens) for encoder in encoders):
        task.set_fewshot_seed(1234)  # lm-eval's default
        task.build_all_requests(
            samples=documents if limit and not drawn else None,
            apply_chat_template=chat,
            fewshot_as_multiturn=chat,
            chat_template=encoder.chat if chat else None,
        )
        if drawn:
            task._instances = [request for request in task.instances if request.doc_id in places]
            for request in task.instances:
                request.doc_id = places[request.doc_id]
        sides.append(
            [[encoder.encode(r, documents[r.doc_id] << 16 | i) for i in range(r.repeats)] for r in task.instances]
        )
    for instance, ours, theirs in zip(task.instances, *sides, strict=True):
        if ours != theirs:
            raise different_ids(f"item {documents[instance.doc_id]}")
    return Prepared(name, options, task, documents, sides[0], metric, options.filter or filters[0])


@dataclass(frozen=True)
class _Answer:
    score: Any
    text: str
    prompt: str
    choices: int  # 0 if the answer is free


def _answers(prepared: Prepared, results: dict[Job, Any]) -> list[_Answer]:
    task = prepared.task
    items: list[list[Any]] = [[] for _ in prepared.documents]
    for instance, repeats in zip(task.instances, prepared.requests, strict=True):
        instance.resps, instance.filtered_resps = [request.answer(results) for request in repeats], {}
        items[instance.doc_id].append(instance)
    if task.OUTPUT_TYPE == _ROLLING:
        return [_Answer(first.resps[0], "", "", 0) for first, *_ in items]
    task.apply_filters()
    answers = []
    for item in items:
        score = task.process_results(item[0].doc, [i.filtered_resps[prepared.filter] for i in item])[prepared.metric]
        prompt = item[0].args[0] if len({i.args[0] for i in item}) == 1 else ""
        lines = [
            f"{i.resps[0][0]:8.2f}  {i.args[0][len(prompt) :][-300:]}{i.args[1]}"
            if i.request_type == "loglikelihood"
            else str(i.resps[0])
            for i in item
        ]
        choices = len(task.doc_to_choice(item[0].doc)) if task.OUTPUT_TYPE == "multiple_choice" else 0
        answers.append(_Answer(score, "\n".join(lines), prompt[-600:], choices))
    return answers


def assess(
    prepared: Prepared, baseline: dict[Job, Any], candidate: dict[Job, Any], suite: Suite, encoder: Encoder
) -> Findings:
    before, after = _answers(prepared, baseline), _answers(prepared, candidate)
    b, c = [answer.score for answer in before], [answer.score for answer in after]
    tokens, truncated = [0] * len(b), set()
    for instance, (request, *_) in zip(prepared.task.instances, prepared.requests, strict=True):
        tokens[instance.doc_id] += sum(len(job.ids) - job.start for job in request.jobs if isinstance(job, Score))
        truncated |= {instance.doc_id} if request.truncated else set()
    details = {"metric": prepared.metric, "available": len(prepared.task.eval_docs), "truncated": len(truncated)}
    notes, worst = [prepared.metric], []
    if prepared.task.OUTPUT_TYPE == _ROLLING:
        name, tolerance = f"{prepared.name} perplexity ratio", suite.tolerances.task_perplexity
        fields = perplexity(b, c, tokens, encoder, suite.confidence)
    else:
        name, tolerance = f"{prepared.name} recovery", suite.tolerances.task_recovery
        fields, change = _recovery(prepared, before, after, suite.confidence)
        if change is not None:
            details |= {"lost": int((change < 0).sum()), "gained": int((change > 0).sum())}
            notes.append(f"{details['lost']} lost, {details['gained']} gained")
            worst = [
                Contrast(
                    f"{prepared.name}, item {prepared.documents[i]}",
                    before[i].prompt,
                    (f"Baseline: {prepared.metric} {b[i]:g}", before[i].text),
                    (f"Candidate: {prepared.metric} {c[i]:g}", after[i].text),
                )
                for i in np.argsort(change, kind="stable")[:_SHOWN]
                if change[i] < 0
            ]
    notes += [f"{len(truncated)} truncated"] if truncated else []
    tolerance = prepared.options.tolerance or tolerance
    measure = Measure(
        name, "tasks", unit="items", tolerance=tolerance, note="; ".join(notes), details=details, **fields
    )
    items = [
        {"item": item, "baseline": _number(b[i]), "candidate": _number(c[i]), "truncated": i in truncated}
        for i, item in enumerate(prepared.documents)
    ]
    return Findings([measure], {prepared.name: items}, worst)


def _recovery(
    prepared: Prepared, before: list[_Answer], after: list[_Answer], confidence: float
) -> tuple[dict[str, Any], np.ndarray | None]:
    """The fields of a `Measure`, and each item's change if items have scores of their own."""
    b, c = [answer.score for answer in before], [answer.score for answer in after]
    aggregate = prepared.task.aggregation()[prepared.metric]
    rising = prepared.task.higher_is_better().get(prepared.metric) is not False
    scores = {"baseline": float(aggregate(b)), "candidate": float(aggregate(c))}
    if aggregate is mean and rising and all(0 <= score <= 1 for score in b + c):
        chance = np.mean([answer.choices and 1 / answer.choices for answer in before])
        # A free answer's chance is 0, which Wilson's interval leaves behind after one lucky item. Student's takes four.
        at_chance = bool((stats.share if chance else stats.mean)(b, np.ones(len(b)), confidence).low <= chance)
        change = np.subtract(c, b, dtype=float)
        return scores | {"interval": stats.recovery(c, b, confidence), "at_chance": at_chance}, change
    interval = stats.corpus_ratio(*((c, b) if rising else (b, c)), aggregate, confidence)
    return scores | {"interval": interval, "at_chance": rising and scores["baseline"] <= 0}, None


def _number(score: Any) -> float | None:
    """A corpus metric's items hold text, which stays out of the per-item results."""
    return float(score) if isinstance(score, int | float | np.number) else None


def mean_recovery(measures: list[Measure], suite: Suite) -> list[Measure]:
    parts = [m.interval for m in measures if m.name.endswith(" recovery") and not m.at_chance]
    if not parts:
        return []
    note = f"of the {len(parts)} above chance"
    return [Measure("mean recovery", "tasks", stats.average(parts), "items", suite.tolerances.mean_recovery, note=note)]
