"""Avro and JSON records in a Schema Registry's framing, as the plain JSON that every job reads."""

import struct
from collections.abc import Callable
from functools import partial
from io import BytesIO
from typing import Any
from uuid import UUID

from monolith_torch.data.kafka.client import REGISTRY_PREFIX
from monolith_torch.data.kafka.records import Unreadable, to_json
from monolith_torch.errors import InputError, TransientError
from monolith_torch.extras import needs_extra

with needs_extra("registry"):
    import fastavro
    import orjson
    from confluent_kafka.schema_registry import SchemaRegistryClient, dual_schema_id_deserializer
    from confluent_kafka.schema_registry.common.serde import SchemaId
    from confluent_kafka.schema_registry.error import SchemaRegistryError
    from confluent_kafka.serialization import MessageField, SerializationContext, SerializationError

_Reader = Callable[[BytesIO], bytes]
# So that garbage with ever new schema ids cannot fill the memory.
_MOST_SCHEMAS = 10_000


class Registry:
    """`settings` are those of Confluent's client, with "_" for ".". They may hold a password."""

    def __init__(self, settings: dict[str, Any]) -> None:
        try:
            dotted = {name.replace("_", "."): value for name, value in settings.items()}
            self._client = SchemaRegistryClient({"max.retries": 0, "timeout": 10, **dotted})
        except (OSError, TypeError, ValueError) as error:
            # Not a URL that is refused, since it may hold the password.
            cause = str(error).replace(str(settings.get("url")), "")
            raise InputError(f"a setting under kafka.{REGISTRY_PREFIX}* is wrong: {cause}") from None
        self.has_answered = False
        self._readers: dict[Any, _Reader | str] = {}

    def to_json(self, message: Any) -> bytes:
        """Raises TransientError while the registry is down, and InputError if no record could be read."""
        schema_id = SchemaId("AVRO")
        context = SerializationContext(message.topic, MessageField.VALUE, message.headers)
        try:
            payload = dual_schema_id_deserializer(message.value, context, schema_id)
        except (SerializationError, ValueError, struct.error):
            return Unreadable.of(message.value, "its schema's id is cut short")
        key: Any = schema_id.guid or schema_id.id
        if key not in self._readers:
            if len(self._readers) >= _MOST_SCHEMAS:
                self._readers.clear()
            self._readers[key] = self._fetch(key)
        if isinstance(read := self._readers[key], str):
            return Unreadable.of(message.value, read)
        try:
            return read(payload)
        except (ArithmeticError, EOFError, LookupError, MemoryError, TypeError, ValueError) as error:
            return Unreadable.of(message.value, f"it does not fit its schema, {key} ({error})")

    def _fetch(self, name: int | UUID) -> _Reader | str:
        """How to read a schema's records, or why they cannot be."""
        client = self._client
        try:
            schema = (
                client.get_schema(name) if isinstance(name, int) else client.get_schema_by_guid(str(name))
            )
            texts = self._texts(schema)
        except SchemaRegistryError as error:
            if error.http_status_code == 404:
                return f"its schema, {name}, is not in the registry at kafka.{REGISTRY_PREFIX}url"
            is_passing = error.http_status_code >= 500 or error.http_status_code in (408, 429)
            raise (TransientError if is_passing else InputError)(
                f"the Schema Registry said: {error}"
            ) from error
        except Exception as error:
            # The HTTP library under the client, and so its errors, differ by release.
            raise TransientError(
                f"the Schema Registry did not answer ({error}): check kafka.{REGISTRY_PREFIX}url"
            ) from error
        self.has_answered = True
        if schema.schema_type == "JSON":
            return BytesIO.read
        if schema.schema_type not in (None, "AVRO"):
            raise InputError(f"schema {name} is of type {schema.schema_type}: only Avro and JSON can be read")
        named: dict[str, Any] = {}
        for text in dict.fromkeys(texts):
            parsed = fastavro.parse_schema(orjson.loads(text), named)
        return partial(_read_avro, parsed)

    def _texts(self, schema: Any) -> list[str]:
        """`schema` and those that it refers to, each after its own references."""
        texts: list[str] = []
        for reference in schema.references or ():
            found = self._client.get_version(reference.subject, reference.version, deleted=True)
            texts += self._texts(found.schema)
        return [*texts, schema.schema_str]


def _read_avro(schema: Any, payload: BytesIO) -> bytes:
    record: Any = fastavro.schemaless_reader(payload, schema)
    if payload.read(1):
        # Avro has no checksum, so this is the one sign of a schema from another registry.
        raise ValueError("bytes are left over")
    return to_json(record)
