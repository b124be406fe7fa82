"""Query parameters that several lists take."""

from typing import Annotated

from fastapi import Query

Name = Annotated[str, Query(max_length=1000)]
Search = Annotated[str, Query(max_length=200)]
Offset = Annotated[int, Query(ge=0, lt=2**62)]
Limit = Annotated[int | None, Query(ge=0, lt=2**62, description="The most to list; all if left out.")]
