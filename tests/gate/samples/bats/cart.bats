@test "prints in colour" {
  printf '\033[32mfine\033[0m\n' >&3
  [ 1 = 1 ]
}

@test "adds tax" {
  printf '\033[31mwrong\033[0m\n'
  [ 1 = 2 ]
}
