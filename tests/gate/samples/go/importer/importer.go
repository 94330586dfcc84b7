package importer

import _ "example.com/shop/many"
