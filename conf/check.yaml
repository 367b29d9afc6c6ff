defaults:
  - check_schema
  - common
  - _self_
