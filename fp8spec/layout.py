"""What host and device tell each other: the columns of the device's tables, and the shapes of a step.

The host decides shapes, which are upper bounds. The device owns positions, token values and the true counts.
`kernels/cpu/tables.h` mirrors these columns.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

MAX_DRAFTS = 15
BINS = 16  # a draft's confidence, and the length of a lookup's match, each fall in one of this many bins
EXCERPT = 96  # the most tokens of an earlier output that a row's lookup is shown
ABSENT = -1e30  # the stored logit of a token that a draft's vocabulary lacks. It is finite, so it is no fault.
NO_LIMIT = 2**30
MAX_BIASES = 1024
MAX_BAD_WORDS = 128
MAX_BANS = MAX_BIASES + 2 * MAX_BAD_WORDS + 64  # stop ids, each bad word with and without a space, and end tokens


class Slot(IntEnum):
    """Columns of `State.slots` (int32): one running sequence each."""

    LENGTH = 0  # tokens known for certain: the prompt and all that was emitted
    CACHED = 1  # positions that hold the target's KV
    DRAFT_CACHED = 2  # positions that hold the draft's KV
    PROMPT = 3  # length of the prompt
    LIMIT = 4  # the sequence is inert once LENGTH reaches this
    SEED_LOW = 5
    SEED_HIGH = 6
    NEEDS_LOGITS = 7  # 1: needs more than temperature, so its logits are stored; 0: the LM head's epilogue decides
    TOP_K = 8  # 0 is off
    LOGPROBS = 9  # how many top logprobs to report; -1 for no logprobs at all
    BIASES = 10  # entries used in `State.bias_ids`
    BANS = 11  # entries used in `State.bans`
    MASKED = 12  # 1: `State.masks` applies
    CLIPPED = 13  # K and V values of the target that saturated FP8, so far
    FAULTS = 14  # above 0 once the target produced a K or V value that is not finite
    WIDTH = 16


class Sampling(IntEnum):
    """Columns of `State.sampling_options` (float32), by slot."""

    TEMPERATURE = 0  # 0 is greedy
    TOP_P = 1
    MIN_P = 2
    REPETITION = 3
    FREQUENCY = 4
    PRESENCE = 5
    WIDTH = 8


class Ban(IntEnum):
    """Columns of `State.bans` (int32): TOKEN may not be drawn at a position below UNTIL that follows PREFIX."""

    TOKEN = 0
    UNTIL = 1
    PREFIX = 2  # latest token first, padded with -1; it matches generated tokens only
    WIDTH = 32


class Row(IntEnum):
    """Columns of `State.rows` (int32). The host uploads those before PROPOSED and zeros, and reads the table back.

    A row of zeros is padding: no kernel may write anything for it.
    """

    SLOT = 0
    FEED = 1  # known tokens for the target to process
    SAMPLES = 2  # how many of the last fed tokens go through the LM head
    DRAFT_FEED = 3  # the most known tokens that the draft model's next pass may process
    DRAFTS_LEFT = 4  # drafts that a model may still make
    PROPOSAL = 5  # this row's first index in `State.proposals`
    MAY_COPY = 6  # drafts that a lookup may make
    EXCERPT = 7  # entries used in this row's line of `State.excerpts`
    PROPOSED = 8  # drafts that a model made
    SUBMITTED = 9  # drafts sent to verification: COPIED, PROPOSED, or one fewer when the last was too unsure
    MATCH = 10  # how many of the last tokens the lookup found elsewhere; 0 for too few
    COPIED = 11  # drafts that the lookup made
    GUESS = 12  # what it would have copied next, or -1. The target's own token shows for free if that was right.
    EMITTED = 13
    FAULT = 14
    # This row's first index in `State.logits`, `.logprobs` and `.logprob_ids`; before verification, in a block's logits
    SAMPLE_START = 15
    FIRST = 16  # copies of the row's span in the target's pass
    COUNT = 17
    DRAFT_CACHED = 18  # copies of the slot's columns after the step
    CLIPPED = 19
    DRAFTS = 32  # PROPOSED or COPIED tokens
    CONFIDENCE = 48  # PROPOSED bins
    TOKENS = 64  # EMITTED tokens
    WIDTH = 80


class Fault(IntEnum):
    NONE = 0
    NOT_FINITE = 1
    NOTHING_ALLOWED = 2


class Policy(IntEnum):
    """The arrays in `State.policy` (float32, BINS long). A draft's odds are the product of ACCEPTANCE up to it."""

    ACCEPTANCE = 0  # by confidence bin
    KEEP = 1  # by index in the run: the draft is verified if its odds are at least this
    GO = 2  # by index in the run: another draft follows if its odds are at least this
    COPY_ALONE = 3  # by length of match: the tokens that a lookup copies
    COPY_INSTEAD = 4  # the same for a row that a model would draft for. At 0, the row is left to the model.
    HEIGHT = 5


class Span(IntEnum):
    """Columns of `Batch.spans` (int32): where one row's tokens and samples lie in a pass."""

    SLOT = 0
    FIRST = 1  # position of its first token
    START = 2  # index of its first token: the sum of COUNT over earlier rows
    COUNT = 3
    SAMPLE_START = 4  # the sum of SAMPLES over earlier rows
    SAMPLES = 5  # tokens that go through the LM head; in the target's pass, its last ones
    WIDTH = 8


class Item(IntEnum):
    """Columns of `Items.table` (int32): one token, or one sample, of a pass."""

    ROW = 0
    SLOT = 1
    POSITION = 2  # a sample at position p draws the token at p + 1
    SOURCE = 3  # a token's id, or a sample's index among the pass's tokens
    WIDTH = 4


class Noise(IntEnum):
    """Streams of the generator. Its key is the seed, and its counter is (token id, position drawn, stream, 0)."""

    SHARED = 0  # the target's draws, and the draft's under the coupled rule
    DRAFT = 1  # the draft's draws under the standard rule
    ACCEPT = 2  # the standard rule's uniform, at token id 0


@dataclass(frozen=True)
class Shape:
    """Upper bounds for one pass of one model."""

    rows: int
    tokens: int
    samples: int
    longest: int  # tokens of any one row
    needs_logits: bool = False  # whether any row may have `Slot.NEEDS_LOGITS`


class Reads(IntEnum):
    """The known tokens that a drafter's pass reads."""

    UNSEEN = 0  # from the end of its own cache, up to `Row.DRAFT_FEED` of them. It drafts once it has caught up.
    NEWEST = 1  # the last token or draft, in each row that may still draft
    VERIFIED = 2  # line for line, those of the target's finished pass. A row's sample is the last that was kept.


@dataclass(frozen=True)
class DraftPass:
    """How `Kernels.arrange` lays out a pass of a drafter."""

    reads: Reads = Reads.UNSEEN
    limit: int = NO_LIMIT  # positions that the drafter has, if it reads UNSEEN
    shift: int = 0  # 1: a line at position p is given the token at p + 1
    block: int = 1  # drafts that the pass can make. Mask tokens follow the newest token, to stand for the later ones.
    mask_token: int = -1
    fill_in: int = 0  # 1: a mask predicts its own position and not the next, so the block needs one more


@dataclass(frozen=True)
class StepShape:
    target: Shape
    draft: Shape | None  # the known tokens of a model's first pass; None if it has no pass
    drafts: int  # the most that a model may make for any row


@dataclass(frozen=True)
class DrafterTraits:
    """All that the scheduler, the draft-length controller and the runner know of a model that drafts."""

    method: str  # a label, for logs and metrics
    # A draft model reads the text, when that pays, and so must catch up after a pause. A head reads the target's
    # hidden states, which do not last, and so writes its KV after every pass of the target.
    reads: Literal["text", "taps"]
    passes: Literal["per_draft", "once"]
    most_drafts: int  # in one step
    steady_feed: int  # the most known tokens that its first pass reads when it is not behind
    masks: int = 0  # the most mask tokens in its pass, whose KV lies beyond the known tokens
    lookahead: int = 0  # its KV at a position depends on this many later tokens
    max_context: int | None = None  # beyond it, a request goes on without the model's drafts


@dataclass(frozen=True)
class Lookup:
    """Drafting by copying what followed an earlier match of the text's last tokens. It can run beside any model."""

    method: str  # a label, for logs and metrics
    shortest: int  # tokens in a match
    longest: int
    corpus_requests: int = 0  # earlier outputs that are searched too
    corpus_tokens: int = 0  # the most that they may hold in all


@dataclass(frozen=True)
class Limits:
    max_len: int
    sequences: int
    tokens: int  # in one pass of the target
    samples: int  # tokens that go through the LM head in one pass
    max_drafts: int  # of one row in one step
    page_size: int
    pages: int
    window: int = 0  # positions that the target's windowed layers keep, in a pool of their own; 0 if there is none
    window_pages: int = 0

    @property
    def pages_per_window(self) -> int:
        """The most that a decoding sequence needs of that pool. Its window and its next tokens may straddle a page."""
        return -(-self.window // self.page_size) + 2

    @property
    def draft_tokens(self) -> int:
        """In one pass of a drafter: all that the target reads, and each row's last draft."""
        return self.tokens + self.sequences
