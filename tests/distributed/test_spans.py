from array import array

import msgspec

from kvrelay.distributed.spans import SentSpan, SentSpans, SpanDecoder, SpanEncoder
from kvrelay.kernels.batch import Span


def test_followers_get_every_field_of_a_span_and_each_table_once():
    assert set(SentSpan.__struct_fields__) == set(Span.__struct_fields__) - {"prefix"}
    first, window, moved, second = (array("i", blocks) for blocks in ([1, 2], [3, 4], [9, 4], [5]))
    steps = [
        [Span(first, 0, 20, 3, window_blocks=window, adapter="a"), Span(second, 0, 4)],
        [Span(second, 4, 5), Span(second, 5, 6, is_draft=True), Span(first, 20, 21, 3, window_blocks=moved)],
    ]
    encoder, decoder, tables_sent = SpanEncoder(), SpanDecoder(), []
    for spans in steps:
        sent = msgspec.msgpack.decode(msgspec.msgpack.encode(encoder.encode(spans)), type=SentSpans)
        assert decoder.decode(sent) == spans
        tables_sent.append([table for table in sent.tables if isinstance(table, list)])
    assert tables_sent == [[[1, 2], [3, 4], [5]], [[9, 4]]]
