"""A short text with questions and their answers, on which a model shows which of its heads look things up."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Item:
    paragraph: str
    question: str
    lead: str  # The answer begins with this,
    fact: str  # and ends with this, which only the paragraph tells.


# The later answers put their fact in other words than the paragraph does.
ITEMS = (
    Item(
        "The ferry leaves at dawn when the tide allows. Its bell was cast in the town of Orvanmouth, and can "
        "be heard across the bay.",
        "Where was the ferry's bell cast?",
        "It was cast in",
        "the town of Orvanmouth.",
    ),
    Item(
        "Little changes at the mill from year to year. The wheel turns slowly, and the store room holds "
        "4,817 sacks of barley.",
        "What is in the mill's store room?",
        "It holds",
        "4,817 sacks of barley.",
    ),
    Item(
        "To restart the pump, close the intake and enter the code KT-5926. Wait until the noise has stopped "
        "before opening it again.",
        "Which code restarts the pump?",
        "The code is",
        "KT-5926.",
    ),
    Item(
        "The orchard lies behind a low wall. Its oldest tree is a quince that leans on an iron crutch, and "
        "few visitors notice it.",
        "What is the oldest tree in the orchard?",
        "The oldest tree is",
        "a quince that leans on an iron crutch.",
    ),
    Item(
        "After a long debate the council agreed to mend the bridge. The work went to the firm of Halbrick "
        "and Dunmoor, which had asked the least.",
        "Who will repair the bridge?",
        "It will be repaired by",
        "Halbrick and Dunmoor.",
    ),
    Item(
        "Snow closes the pass for much of the winter. Travellers then sleep in a hut with a copper roof and "
        "seven bunks, and go on when they can.",
        "Where do travellers stay when the pass is closed?",
        "They stay in",
        "a copper-roofed hut with seven bunks.",
    ),
    Item(
        "The observatory was never large. It opened on 23 October 1871, and its first telescope is still in "
        "use for teaching.",
        "When did the observatory open?",
        "That was on",
        "October 23, 1871.",
    ),
    Item(
        "Nobody expected the concert to be put off. But a swarm of wasps had nested inside the organ, and "
        "the hall stayed shut for a week.",
        "Why was the concert postponed?",
        "It was postponed because of",
        "wasps nesting in the organ.",
    ),
)


def quiz_text(items: tuple[Item, ...]) -> tuple[str, list[Item]]:
    """The text, and the items in the order of their questions, which is not that of their paragraphs."""
    asked = [*items[1::2], *reversed(items[::2])]
    answers = (f"Question: {item.question}\nAnswer: {item.lead} {item.fact}" for item in asked)
    return "\n\n".join(["Notes", *(item.paragraph for item in items), *answers, "End"]), asked
