"""A request's conversation, from its own items and the stored responses that it refers to."""

from outrider.cluster.api.response_store import ResponseStore, split_item_id
from outrider.cluster.api.responses.items import Item, ItemReference
from outrider.cluster.frontend.chat_messages import Message
from outrider.configs.errors import RequestError


def referenced_ids(previous_id: str | None, items: list[Item]) -> set[str]:
    """The stored responses that a request needs."""
    ids = {split_item_id(item.id)[0] for item in items if isinstance(item, ItemReference)}
    return ids if previous_id is None else ids | {previous_id}


def read_history(store: ResponseStore, previous_id: str | None, items: list[Item]) -> list[Message]:
    references = [item.id for item in items if isinstance(item, ItemReference)]
    if len(set(references)) < len(references):  # a small body could stand for gigabytes
        raise RequestError("input: two item references have the same id")
    earlier = [] if previous_id is None else store.conversation(previous_id)
    return earlier + [
        store.output_message(item.id) if isinstance(item, ItemReference) else item.message()
        for item in items
    ]
