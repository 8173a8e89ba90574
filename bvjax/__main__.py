from bvjax._cli.main import console

console()
