PASSAGE = (
    "The ferry left the harbour a little after six, and by the time it cleared the breakwater the fog had closed "
    "behind it. The engineer stood at the rail with a notebook, counting the seconds between the horn and its echo "
    "from the cliffs. She had made this crossing every week for three years, first to repair the lighthouse radio "
    "and later because the keeper's daughter wanted lessons in arithmetic. Sound travels about a third of a "
    "kilometre in a second, she had told the girl, so a slow count to six means that the rocks are a kilometre "
    "away. Today the echo came back on the count of four. She walked forward to the wheelhouse, knocked twice, and "
    "asked the captain whether he had noticed that the tide was running harder than the tables said it should. "
    "He had not, but he turned the wheel ten degrees to the north and rang down for half speed. Then he asked her"
)
