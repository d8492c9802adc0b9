"""From files to questions and passages: readers, layouts, splits, task sources and the toy world."""
